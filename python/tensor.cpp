// Reads a torch tensor as the kernels see it.
#include "binding.h"
#include "dlpack.h"

namespace fk {
namespace {

DType dtype_of(const dlpack::View& view) {
  const auto is = [&](dlpack::Kind kind, int bits) {
    return view.kind == kind && view.bits == bits;
  };
  return is(dlpack::kFloat, 32)    ? DType::kFloat32
         : is(dlpack::kInt, 64)    ? DType::kInt64
         : is(dlpack::kFloat, 16)  ? DType::kFloat16
         : is(dlpack::kBFloat, 16) ? DType::kBFloat16
         : is(dlpack::kBool, 8)    ? DType::kBool
         : is(dlpack::kInt, 32)    ? DType::kInt32
                                   : DType::kNone;
}

}  // namespace

bool read_tensor(py::handle source, Tensor& tensor) {
  if (source.is_none()) return true;
  dlpack::View view;
  if (!dlpack::read(source.ptr(), view)) throw py::error_already_set();
  tensor.dtype = dtype_of(view);
  if (!tensor || view.rank > Tensor::kMaxRank) return false;
  tensor.rank = view.rank;
  std::copy_n(view.size, view.rank, tensor.size);
  std::copy_n(view.stride, view.rank, tensor.stride);
  tensor.data = view.base && tensor.numel() > 0 ? view.base + view.byte_offset : nullptr;
  return true;
}

}  // namespace fk
