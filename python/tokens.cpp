#include <pybind11/stl.h>

#include "binding.h"
#include "cpu/tokens/kernels.h"

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, stack);
  FK_BIND_CPU(cpu, stack_backward);
  FK_BIND_CPU(cpu, pool);
  FK_BIND_CPU(cpu, pool_backward);
  FK_BIND_CPU(cpu, mix);
  FK_BIND_CPU(cpu, mix_backward);
});
