// A LayerNorm of float32 rows that are padded with zeros to whole vectors.
#pragma once

#include <cmath>

#include "cpu/blocks.h"
#include "cpu/matrix.h"

namespace fk::FK_ISA::mixer {

class Norm {
 public:
  Norm(In scale, In shift, double eps)
      : width_(scale.size[0]), stride_(padded(width_)), eps_(eps), parameters_(2 * stride_) {
    read_block(row_of(scale), parameters_.data(), stride_);
    read_block(row_of(shift), parameters_.data() + stride_, stride_);
  }

  static Slice row_of(In vector) { return Slice::of(vector, 0, 0).some_rows(0, 1); }

  FK_INLINE void apply(const float* x, float* out) const {
    const Moments moments = measure(x);
    const float *const scale = parameters_.data(), *const shift = scale + stride_;
    for (int64_t j = 0, end = stride_; j < end; j += kLanes)
      store(out + j, standard(x, j, moments) * load(scale + j) + load(shift + j));
  }

  // Turns the result's gradient into that of x, plus `other`. Adds the gradients of the scale and
  // of the shift to the two rows of `sums`.
  FK_INLINE void differentiate(const float* x, float* grad, const float* other, float* sums) const {
    const Moments moments = measure(x);
    const float* const scale = parameters_.data();
    const int64_t end = stride_;
    Vec total{}, aligned{};
    for (int64_t j = 0; j < end; j += kLanes) {
      const Vec incoming = load(grad + j), product = incoming * standard(x, j, moments);
      store(sums + j, load(sums + j) + product);
      store(sums + end + j, load(sums + end + j) + incoming);
      total += incoming * load(scale + j);
      aligned += product * load(scale + j);
    }
    const float mean = reduce_sum(total) / width_, slope = reduce_sum(aligned) / width_;
    for (int64_t j = 0; j < end; j += kLanes) {
      const Vec own = load(grad + j) * load(scale + j) - mean - standard(x, j, moments) * slope;
      store(grad + j, real(j, own * moments.inverse_deviation + load(other + j)));
    }
  }

 private:
  struct Moments {
    float mean, inverse_deviation;
  };

  FK_INLINE Vec real(int64_t j, Vec x) const {
    return lane_numbers() < int32_t(width_ - j) ? x : Vec{};
  }

  FK_INLINE Vec standard(const float* x, int64_t j, Moments moments) const {
    return real(j, (load(x + j) - moments.mean) * moments.inverse_deviation);
  }

  FK_INLINE Moments measure(const float* x) const {
    Vec total{}, squares{};
    for (int64_t j = 0; j < stride_; j += kLanes) total += load(x + j);
    const float mean = reduce_sum(total) / width_;
    for (int64_t j = 0; j < stride_; j += kLanes) {
      const Vec distance = real(j, load(x + j) - mean);
      squares += distance * distance;
    }
    return {mean, 1 / std::sqrt(reduce_sum(squares) / width_ + eps_)};
  }

  const int64_t width_, stride_;
  const float eps_;
  const Buffer<float> parameters_;  // the scale, then the shift
};

}  // namespace fk::FK_ISA::mixer
