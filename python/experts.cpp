#include "binding.h"
#include "cpu/experts/kernels.h"

namespace pybind11::detail {

template <>
struct type_caster<fk::Implied> {
  PYBIND11_TYPE_CASTER(fk::Implied, const_name("object"));
  bool load(handle, bool) { return true; }
};

// A list of no tensor, of one that stacks the experts, or of one for each expert.
template <int kRank>
struct type_caster<fk::PerExpert<kRank>> {
  PYBIND11_TYPE_CASTER(fk::PerExpert<kRank>, const_name("list[torch.Tensor]"));
  bool load(handle source, bool) {
    if (!PyList_Check(source.ptr())) return false;
    const auto tensors = reinterpret_borrow<list>(source);
    for (const handle item : tensors) {
      fk::Tensor tensor;
      if (!fk::read_tensor(item, tensor) || tensor.rank < kRank) return false;
      const fk::PerExpert<kRank> own(tensor);
      if (!value) value = own;
      if (own.dtype != value.dtype || own.bytes != value.bytes) return false;
      if (tensors.size() > 1) value.table.push_back(own.first);
    }
    return true;
  }
};

}  // namespace pybind11::detail

static const fk::CpuFamily family([](py::module_& cpu) {
  FK_BIND_CPU(cpu, grouped_product);
  FK_BIND_CPU(cpu, grouped_product_backward);
  FK_BIND_CPU(cpu, add_weight_gradient);
  FK_BIND_CPU(cpu, ffn_forward);
  FK_BIND_CPU(cpu, ffn_backward);
});
