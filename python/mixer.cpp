#include "binding.h"
#include "cpu/mixer/kernels.h"

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, mix);
  FK_BIND_CPU(cpu, mix_backward);
});
