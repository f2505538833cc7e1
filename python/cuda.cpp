#ifdef FK_WITH_CUDA
#include "binding.h"
#include "cuda/kernels.h"

namespace fk {
namespace {

// Python calls it with the device and the stream, then the kernel's own arguments.
template <class... Arguments>
void bind(py::module_& module, const char* name, void (*kernel)(Arguments...)) {
  module.def(
      name,
      [kernel](int device, uintptr_t stream, Arguments... arguments) {
        cuda::use_stream(device, stream);
        kernel(arguments...);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

void bind_cuda(py::module_& module) {
  module.def("probe", cuda::probe);
  bind(module, "plan_routes", cuda::plan_routes);
  bind(module, "gather_rows", cuda::gather_rows);
  bind(module, "sum_choices", cuda::sum_choices);
  bind(module, "sum_choices_backward", cuda::sum_choices_backward);
  bind(module, "log_mixture", cuda::log_mixture);
  bind(module, "log_mixture_backward", cuda::log_mixture_backward);
}

}  // namespace fk
#endif
