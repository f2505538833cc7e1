// The gradient of a stacked weight or bias: for each expert, a sum over its segments.
#pragma once

#include "cpu/experts/layout.h"
#include "cpu/experts/multiply.h"

namespace fk::FK_ISA::experts {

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

// Has products add up to `target`: in place if it is float32, and otherwise in `scratch`.
inline Result summing_to(const Matrix& target, const ScratchMatrix& scratch) {
  if (!target || target.dtype == DType::kFloat32) return {target};
  return {scratch.shaped(target.rows, target.columns), false, target};
}

}  // namespace fk::FK_ISA::experts
