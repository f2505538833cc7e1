#include "binding.h"
#include "cpu/experts/kernels.h"

namespace pybind11::detail {

template <>
struct type_caster<fk::Implied> {
  PYBIND11_TYPE_CASTER(fk::Implied, const_name("object"));
  bool load(handle, bool) { return true; }
};

}  // namespace pybind11::detail

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, grouped_product);
  FK_BIND_CPU(cpu, grouped_product_backward);
  FK_BIND_CPU(cpu, ffn_forward);
  FK_BIND_CPU(cpu, ffn_backward);
});
