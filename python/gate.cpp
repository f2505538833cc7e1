#include "binding.h"
#include "cpu/gate/kernels.h"

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, gate_forward);
  FK_BIND_CPU(cpu, gate_backward);
  FK_BIND_CPU(cpu, select_forward);
  FK_BIND_CPU(cpu, select_backward);
  FK_BIND_CPU(cpu, balance_forward);
  FK_BIND_CPU(cpu, balance_backward);
});
