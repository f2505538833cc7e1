// Tensors that a kernel makes for itself, to hand to other kernels.
#pragma once

#include <initializer_list>

#include "cpu/parallel.h"

namespace fk::FK_ISA {

using Sizes = std::initializer_list<int64_t>;

// The same memory in another contiguous shape. None stays None.
inline Output shaped(In tensor, Sizes sizes) {
  if (!tensor) return {};
  Output view{{tensor.data, tensor.dtype, int(sizes.size())}};
  std::copy(sizes.begin(), sizes.end(), view.size);
  for (int64_t axis = view.rank - 1, step = 1; axis >= 0; step *= view.size[axis--])
    view.stride[axis] = step;
  return view;
}

// Contiguous and uninitialised.
class Temporary {
 public:
  Temporary(Sizes sizes, DType dtype = DType::kFloat32)
      : tensor_(shaped({nullptr, dtype}, sizes)),
        memory_(tensor_.numel() * tensor_.element_bytes()) {
    tensor_.data = memory_.data();
  }
  operator Out() const { return tensor_; }
  float* data() const { return tensor_.as<float>(); }

 private:
  Output tensor_;
  Buffer<char> memory_;
};

}  // namespace fk::FK_ISA
