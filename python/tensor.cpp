// Reads a torch tensor through its Python attributes, which do not change with torch's C++ ABI.
#include <pybind11/gil_safe_call_once.h>

#include "binding.h"

namespace fk {
namespace {

struct Names {
  py::str data_ptr{"data_ptr"}, dtype{"dtype"}, shape{"shape"}, stride{"stride"};
  std::vector<std::pair<py::object, DType>> dtypes;

  Names() {
    const py::module_ torch = py::module_::import("torch");
    dtypes = {{torch.attr("float32"), DType::kFloat32}, {torch.attr("int64"), DType::kInt64},
              {torch.attr("float16"), DType::kFloat16}, {torch.attr("bfloat16"), DType::kBFloat16},
              {torch.attr("bool"), DType::kBool},       {torch.attr("int32"), DType::kInt32}};
    for (py::str* name : {&data_ptr, &dtype, &shape, &stride})
      PyUnicode_InternInPlace(&name->ptr());
  }
};

// Without the bound method and the argument tuple that pybind11's own call would build.
py::object call_method(py::handle object, const py::str& name) {
  PyObject* const result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace

bool read_tensor(py::handle source, Tensor& tensor) {
  if (source.is_none()) return true;
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Names> storage;
  const Names& names = storage.call_once_and_store_result([] { return Names(); }).get_stored();

  const py::object dtype = source.attr(names.dtype);
  for (const auto& [known, ours] : names.dtypes)
    if (dtype.is(known)) tensor.dtype = ours;
  const py::tuple shape = source.attr(names.shape), stride = call_method(source, names.stride);
  if (!tensor || shape.size() > Tensor::kMaxRank) return false;

  tensor.data = PyLong_AsVoidPtr(call_method(source, names.data_ptr).ptr());
  tensor.rank = shape.size();
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.size[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
    tensor.stride[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), axis));
  }
  return true;
}

}  // namespace fk
