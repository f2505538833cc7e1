// Recognises plain arguments, for the shortcuts of fusemoe_kernels/runtime/plain.py.
#include <string>

#include "binding.h"
#include "dlpack.h"

namespace fk {
namespace {

// They live as long as the process.
PyObject *tensor_type, *parameter_type, *dtype_type;
PyObject *is_neg, *untyped_storage, *storage_offset, *nbytes;  // methods, not yet bound
PyObject *module_getattr, *getattr_name, *dict_name, *registries[3];

bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type));
}

bool is_empty(const dlpack::View& view) { return std::count(view.size, view.size + view.rank, 0); }

py::object call(py::handle object, PyObject* method) {
  const auto result = py::reinterpret_steal<py::object>(PyObject_CallOneArg(method, object.ptr()));
  if (!result) throw py::error_already_set();
  return result;
}

// Whether the storage reaches the last element. It may have been freed or shrunk under the tensor.
bool is_stored(PyObject* tensor, const dlpack::View& view) {
  int64_t last = PyLong_AsLongLong(call(tensor, storage_offset).ptr());
  for (int axis = 0; axis < view.rank; ++axis) last += (view.size[axis] - 1) * view.stride[axis];
  const int64_t held = PyLong_AsLongLong(call(call(tensor, untyped_storage), nbytes).ptr());
  return (last + 1) * (view.bits / 8) <= held;
}

// No subclass, and dense, in the memory of a CPU or a GPU.
bool read_plain(PyObject* object, dlpack::View& view, bool measure_storage = true) {
  const void* const type = Py_TYPE(object);
  if (type != tensor_type && type != parameter_type) return false;
  if (!dlpack::read(object, view)) {
    PyErr_Clear();
    return false;
  }
  if (view.device != dlpack::kCpu && view.device != dlpack::kCuda) return false;
  if (is_empty(view)) return true;
  return view.base && (!measure_storage || is_stored(object, view));  // lazy zeros have no base
}

// As torch defines it: the stride of an axis of size 1 means nothing.
bool is_contiguous(const dlpack::View& view) {
  int64_t expected = 1;
  for (int axis = view.rank - 1; axis >= 0; expected *= view.size[axis--])
    if (view.size[axis] != 1 && view.stride[axis] != expected) return is_empty(view);
  return true;
}

// Whether the memory holds the negatives of the values, as in `z.conj().imag`.
bool is_negated(PyObject* tensor) { return call(tensor, is_neg).ptr() == Py_True; }

bool is_ready(PyObject* argument, bool dense, bool measure_storage) {
  for (Py_ssize_t i = 0; PyList_Check(argument) && i < PyList_GET_SIZE(argument); ++i)
    if (!is_ready(PyList_GET_ITEM(argument, i), dense, measure_storage)) return false;
  if (!is_tensor(argument)) return true;
  dlpack::View view;
  if (!read_plain(argument, view, measure_storage)) return false;
  const bool whole_numbers = view.kind == dlpack::kInt || view.kind == dlpack::kBool;
  return (!dense || is_contiguous(view)) && (whole_numbers || !is_negated(argument));
}

// Bit i of `dense` says that argument i has to be contiguous. A tensor that has just had its
// signature taken needs no `measure_storage`.
bool are_ready(const py::tuple& arguments, uint64_t dense, bool measure_storage) {
  for (py::handle argument : arguments) {
    if (!is_ready(argument.ptr(), dense & 1, measure_storage)) return false;
    dense >>= 1;
  }
  return true;
}

// Every part starts with its type and gives its length, so no two calls share a text.
template <bool kWithLayout>
bool describe(PyObject* object, std::string& text) {
  const auto put = [&](auto... values) {
    (text.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
    return true;
  };
  put(Py_TYPE(object));
  if (object == Py_None || PyBool_Check(object)) return put(object == Py_True);
  if (PyFloat_CheckExact(object)) return put(PyFloat_AS_DOUBLE(object));
  if (PyLong_CheckExact(object)) {
    int overflow;
    return put(PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
  }
  if (PyUnicode_CheckExact(object)) {
    if (!PyUnicode_IS_COMPACT_ASCII(object)) return false;
    put(PyUnicode_GET_LENGTH(object));
    text.append(static_cast<const char*>(PyUnicode_DATA(object)), PyUnicode_GET_LENGTH(object));
    return true;
  }
  if (PyTuple_Check(object) || (kWithLayout && PyList_CheckExact(object))) {
    const Py_ssize_t size = PySequence_Fast_GET_SIZE(object);
    put(size);
    for (Py_ssize_t i = 0; i < size; ++i)
      if (text.size() > 4096 || !describe<kWithLayout>(PySequence_Fast_GET_ITEM(object, i), text))
        return false;
    return true;
  }
  if (py::type::handle_of(object).ptr() == dtype_type) return put(object);  // there is one of each
  dlpack::View view;
  if (!read_plain(object, view, !kWithLayout)) return false;
  put(view.device, view.device_index, view.kind, view.bits, view.lanes, view.rank);
  std::for_each(view.size, view.size + view.rank, put);
  if (!kWithLayout) return true;
  std::for_each(view.stride, view.stride + view.rank, put);
  return put(uint8_t((reinterpret_cast<uintptr_t>(view.base) + view.byte_offset) % 16));
}

// The layout is each tensor's strides and its address modulo 16.
template <bool kWithLayout>
py::object signature(const py::tuple& arguments) {
  std::string text;
  text.reserve(512);
  return describe<kWithLayout>(arguments.ptr(), text) ? py::object(py::bytes(text)) : py::none();
}

// A borrowed reference to the parameter, buffer or child of this name, or null.
PyObject* registered(PyObject* own, PyObject* name) {
  for (PyObject* registry : registries) {
    PyObject* const table = PyDict_GetItem(own, registry);
    if (!table || !PyDict_CheckExact(table)) return nullptr;
    if (PyObject* const value = PyDict_GetItem(table, name)) return value;
  }
  return nullptr;
}

// Python looks in the class, then in the instance, and last asks nn.Module's `__getattr__`.
py::tuple attributes(py::handle module, const py::tuple& names) {
  PyTypeObject* const type = Py_TYPE(module.ptr());
  const bool stock = _PyType_Lookup(type, getattr_name) == module_getattr;
  const py::dict own = module.attr(py::handle(dict_name));
  py::tuple values(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    PyObject* const name = PyTuple_GET_ITEM(names.ptr(), i);
    const bool last = stock && !_PyType_Lookup(type, name) && !PyDict_GetItem(own.ptr(), name);
    PyObject* const found = last ? registered(own.ptr(), name) : nullptr;
    values[i] = found ? py::reinterpret_borrow<py::object>(found) : py::getattr(module, name);
  }
  return values;
}

}  // namespace

void bind_plain(py::module_& module) {
  dlpack::exchange();
  const py::module_ torch = py::module_::import("torch");
  const auto keep = [](py::object object) { return object.release().ptr(); };
  tensor_type = keep(torch.attr("Tensor"));
  parameter_type = keep(torch.attr("nn").attr("Parameter"));
  dtype_type = keep(torch.attr("dtype"));
  module_getattr = keep(torch.attr("nn").attr("Module").attr("__getattr__"));
  getattr_name = PyUnicode_InternFromString("__getattr__");
  dict_name = PyUnicode_InternFromString("__dict__");
  registries[0] = PyUnicode_InternFromString("_parameters");
  registries[1] = PyUnicode_InternFromString("_buffers");
  registries[2] = PyUnicode_InternFromString("_modules");
  is_neg = keep(torch.attr("Tensor").attr("is_neg"));
  untyped_storage = keep(torch.attr("Tensor").attr("untyped_storage"));
  storage_offset = keep(torch.attr("Tensor").attr("storage_offset"));
  nbytes = keep(torch.attr("UntypedStorage").attr("nbytes"));
  module.def("are_ready", are_ready);
  module.def("attributes", attributes);
  module.def("signature", signature<false>);
  module.def("signature_with_layout", signature<true>);
}

}  // namespace fk
