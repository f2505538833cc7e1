// fusemoe_kernels._native: the submodules `cpu` and, where nvcc was found, `cuda`.
#include <pybind11/stl.h>

#include "binding.h"

namespace fk {
void bind_cuda(py::module_& module);
void bind_plain(py::module_& module);
}  // namespace fk

namespace {

// Those that this build holds and this processor runs, plainest first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names{"baseline"};
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2"))) return names;
  names.push_back("avx2");
  if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
    names.push_back("avx512");
#endif
  return names;
}

void use_instruction_set(const std::string& name) {
  const auto names = instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw py::value_error("this processor cannot run " + name);
  fk::instruction_set = found - names.begin();
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  use_instruction_set(instruction_sets().back());
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return instruction_sets()[fk::instruction_set]; });
  module.def("use_instruction_set", use_instruction_set);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif

  fk::bind_plain(module);
  py::module_ cpu = module.def_submodule("cpu");
  for (const auto bind : fk::CpuFamily::all()) bind(cpu);
#ifdef FK_WITH_CUDA
  py::module_ cuda = module.def_submodule("cuda");
  fk::bind_cuda(cuda);
#endif
}
