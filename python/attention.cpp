#include "binding.h"
#include "cpu/attention/kernels.h"

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, attend);
  FK_BIND_CPU(cpu, attend_backward);
  FK_BIND_CPU(cpu, embed_series);
  FK_BIND_CPU(cpu, embed_series_backward);
  FK_BIND_CPU(cpu, encode);
  FK_BIND_CPU(cpu, encode_backward);
});
