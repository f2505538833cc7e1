// A gradient that several tasks may contribute to, without atomics and in a fixed order.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace fk::FK_ISA {

class Gradient {
 public:
  // With no `parts`, tasks write straight into `out`. Otherwise each element is written once in
  // each float32 part, and finish() adds the parts up, into `out` and into part 0.
  Gradient(Out out, int64_t parts)
      : needed(out.numel() > 0),
        out_(out),
        parts_(needed ? parts : 0),
        memory_(parts_ * out.numel()) {}

  // Where to write this part, in the layout of `out`.
  Tensor part(int64_t index) const {
    Tensor found = out_;
    if (parts_ == 0) return found;
    found.data = memory_.data() + index * out_.numel();
    found.dtype = DType::kFloat32;
    return found;
  }

  void finish() const {
    constexpr int64_t kRun = 1024;
    const int64_t size = parts_ ? out_.numel() : 0;
    parallel_for(ceil_div(size, kRun), kRun * parts_ / 4, [&](int64_t run) {
      const int64_t first = run * kRun, length = std::min(kRun, size - first);
      float* const total = memory_.data() + first;
      for (int64_t part = 1; part < parts_; ++part)
        for_each_vector(length, [total, other = total + part * size](int64_t i, int64_t n) {
          store(total + i, load(total + i, n) + load(other + i, n), n);
        });
      with_float_type(out_.dtype, [&](auto type) {
        convert(total, out_.as<decltype(type)>() + first, length);
      });
    });
  }

  const bool needed;

 private:
  Out out_;
  const int64_t parts_;
  const Buffer<float> memory_;
};

}  // namespace fk::FK_ISA
