#include "cpu/attention/masked.h"

namespace fk::FK_ISA::attention {

// [centred values | mask] at these slots.
Matrix MaskedProducts::read_block(const Range& slots, int64_t member) {
  const int64_t width = width_, first = slots.first, count = slots.count();
  const float* const centres = sample_.centres();
  const Matrix block{block_memory_.data() + member * block_keys_ * stride_, stride_};
  const Matrix values = sample_.values(first, count, member);
  for (int64_t i = 0; i < count; ++i)
    for (int64_t c = 0; c < width; c += kLanes) {
      const IntVec seen = sample_.seen(first + i, c);
      store(block.row(i) + c, seen ? load(values.row(i) + c) - load(centres + c) : Vec{});
      store(block.row(i) + width + c, seen ? splat(1) : Vec{});
    }
  return block;
}

bool MaskedProducts::average(Matrix weights, int64_t queries) {
  const Matrix sums{sums_.reserve(queries * stride_), stride_};
  block_memory_.reserve(p_.team.size * block_keys_ * stride_);
  sample_.centres();  // before the team reads them
  p_.team.sum(sample_.live.count, blocks(), {sums, queries, 2 * width_}, group_sums_,
              [&](const Range& slots, int64_t member, Matrix to, bool adds) {
                multiply(queries, slots.count(), 2 * width_,
                         weights.from_row(slots.first).transposed(), read_block(slots, member), to,
                         adds);
              });
  IntVec underflows{};
  for (int64_t i = 0; i < queries; ++i)
    for (int64_t c = 0; c < width_; c += kLanes) {
      float *const numerator = sums.row(i) + c, *const denominator = numerator + width_;
      const IntVec observed = sample_.ever_seen(c);
      underflows |= observed & ~(load(denominator) >= kLeastDenominator);
      const Vec inverse = observed ? 1.f / load(denominator) : Vec{};
      store(numerator, observed ? load(numerator) * inverse : Vec{});
      store(denominator, inverse);
    }
  return !any(underflows);
}

void MaskedProducts::write(const Slice& to) {
  const Matrix sums{sums_.data(), stride_};
  const float* const centres = sample_.centres();
  for (int64_t i = 0; i < to.rows; ++i)
    for (int64_t c = 0; c < width_; c += kLanes)
      store(sums.row(i) + c, load(sums.row(i) + c) + load(centres + c));
  write_rows(sums, 1, {to.rows}, to);
}

void MaskedProducts::differentiate(const Slice& grad, Matrix weights, Matrix weight_grads,
                                   Matrix value_grads) {
  // The sums are replaced by the gradients of the two products.
  const Matrix sums{sums_.data(), stride_}, grads = read_rows(grad, {grad.rows}, rows_);
  for (int64_t i = 0; i < grad.rows; ++i)
    for (int64_t c = 0; c < width_; c += kLanes) {
      float *const numerator = sums.row(i) + c, *const denominator = numerator + width_;
      const Vec numerator_grad = load(grads.row(i) + c) * load(denominator);
      store(denominator, -numerator_grad * load(numerator));
      store(numerator, numerator_grad);
    }
  const Matrix transposed{transposed_.reserve(2 * width_ * p_.tile_width), p_.tile_width};
  read_transposed({sums.data, DType::kFloat32, grad.rows, 2 * width_, stride_, 1}, 1, transposed);

  p_.team.share(blocks(), [&](const Range own) {
    for (int64_t b = own.first; b < own.end; ++b) {
      const Range slots(sample_.live.count, blocks(), b);
      const int64_t first = slots.first, count = slots.count();
      const Matrix block = read_block(slots, own.index);
      multiply(count, 2 * width_, p_.tile_width, block, transposed, weight_grads.from_row(first),
               false);
      if (!value_grads.data) continue;
      multiply(count, grad.rows, width_, weights.from_row(first), sums, block, false);
      for (int64_t i = 0; i < count; ++i)
        for (int64_t c = 0; c < width_; c += kLanes) {
          float* const to = value_grads.row(first + i) + c;
          store(to, load(to) + (sample_.seen(first + i, c) ? load(block.row(i) + c) : Vec{}));
        }
    }
  });
}

}  // namespace fk::FK_ISA::attention
