// Turns torch tensors into fk::Tensor without torch's headers, and kernels into Python functions.
#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "cpu/parallel.h"

namespace py = pybind11;

namespace fk {

bool read_tensor(py::handle source, Tensor& tensor);

// Index into {baseline, avx2, avx512}.
inline std::atomic<int> instruction_set{0};

template <class Argument>
void prepare(const Argument&) {}
inline void prepare(const Output& out) {
  prefer_huge_pages(out.data, out.numel() * out.element_bytes());
}

// Python calls it with the thread count, then the kernel's own arguments.
template <class... Arguments, class... Others>
void bind_cpu(py::module_& module, const char* name, void (*baseline)(Arguments...),
              Others... others) {
  const std::array copies{baseline, others...};
  module.def(
      name,
      [copies](int threads, Arguments... arguments) {
        thread_count = threads;
        (prepare(arguments), ...);
        copies[instruction_set](arguments...);
      },
      py::call_guard<py::gil_scoped_release>());
}

// Each family's file in this folder defines one of these, to add its kernels to _native.cpu.
struct CpuFamily {
  explicit CpuFamily(void (*bind)(py::module_&)) { all().push_back(bind); }
  static std::vector<void (*)(py::module_&)>& all() {
    static std::vector<void (*)(py::module_&)> families;
    return families;
  }
};

}  // namespace fk

#ifdef __x86_64__
#define FK_BIND_CPU(module, name) \
  fk::bind_cpu(module, #name, fk::baseline::name, fk::avx2::name, fk::avx512::name)
#else
#define FK_BIND_CPU(module, name) fk::bind_cpu(module, #name, fk::baseline::name)
#endif

namespace pybind11::detail {

template <class View>
struct tensor_caster {
  PYBIND11_TYPE_CASTER(View, const_name("torch.Tensor"));
  bool load(handle source, bool) { return fk::read_tensor(source, value); }
};
template <>
struct type_caster<fk::Tensor> : tensor_caster<fk::Tensor> {};
template <>
struct type_caster<fk::Output> : tensor_caster<fk::Output> {};

}  // namespace pybind11::detail
