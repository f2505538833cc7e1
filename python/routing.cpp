#include "binding.h"
#include "cpu/routing/kernels.h"

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, plan_routes);
  FK_BIND_CPU(cpu, gather_rows);
  FK_BIND_CPU(cpu, sum_choices);
  FK_BIND_CPU(cpu, sum_choices_backward);
  FK_BIND_CPU(cpu, log_mixture);
  FK_BIND_CPU(cpu, log_mixture_backward);
});
