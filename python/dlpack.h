// A torch tensor's pointer, shape and type, through the C exchange interface of DLPack 1.
//
// It does not change with torch's C++ ABI, and takes a twentieth of the time of Python's
// attributes.
#pragma once

#include <pybind11/gil_safe_call_once.h>
#include <pybind11/pybind11.h>

#include <cstdint>

namespace fk::dlpack {

enum Device : int32_t { kCpu = 1, kCuda = 2 };
enum Kind : uint8_t { kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6 };

// Laid out as DLTensor. Its arrays belong to the tensor.
struct View {
  char* base;
  Device device;
  int32_t device_index, rank;
  Kind kind;
  uint8_t bits;
  uint16_t lanes;
  const int64_t *size, *stride;
  uint64_t byte_offset;
};

// Laid out as the start of DLPackExchangeAPI.
struct Exchange {
  uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*view)(void* tensor, View* view);
};

inline const Exchange& exchange() {
  PYBIND11_CONSTINIT static pybind11::gil_safe_call_once_and_store<const Exchange*> storage;
  const auto find = [] {
    const pybind11::capsule capsule =
        pybind11::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
    const Exchange* found = capsule.get_pointer<Exchange>();
    while (found && found->major != 1) found = found->older;
    if (!found) throw pybind11::import_error("this torch does not offer DLPack 1");
    return found;
  };
  return *storage.call_once_and_store_result(find).get_stored();
}

// Fails, with a Python error set, on what is not a dense tensor with memory of its own.
inline bool read(PyObject* tensor, View& view) { return exchange().view(tensor, &view) == 0; }

}  // namespace fk::dlpack
