// The gradient of a stacked weight or bias: for each expert, a sum over its segments.
#pragma once

#include "cpu/experts/layout.h"

namespace fk::FK_ISA {

class ExpertSums {
 public:
  // `grad` is [E, out, in] or [E, out]. It is empty if nobody wants it.
  ExpertSums(Out grad, const std::vector<Segment>& segments);

  explicit operator bool() const { return grad_.numel() > 0; }

  // Where a segment must write its sum: the gradient itself, unless its expert has other segments.
  // A bias's is one row, in float32, and starts as zeros.
  Matrix of_segment(int64_t segment) const;

  // Adds up each expert's segments in order, and zeroes the idle experts.
  void finish() const;

 private:
  Out grad_;
  const std::vector<Segment>& segments_;
  const int64_t size_;                    // of one expert's gradient
  std::vector<int64_t> partial_numbers_;  // segment -> its row of partials_, or -1
  Buffer<float> partials_{0};
};

// A float32 matrix in which to add up what belongs in `target`: itself, or else part of `scratch`.
class Accumulator {
 public:
  Accumulator(const Matrix& target, const Tile& scratch)
      : sums(target.dtype == DType::kFloat32 ? target
                                             : scratch.shaped(target.rows, target.columns)),
        target_(target) {}

  void flush() const {
    if (target_ && sums.cached) copy(sums, target_);
  }

  const Matrix sums;

 private:
  const Matrix target_;
};

}  // namespace fk::FK_ISA
