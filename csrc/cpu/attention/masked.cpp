#include "cpu/attention/masked.h"

namespace fk::FK_ISA::attention {

// Calls body(first slot, count, [centred values | mask]) for each block of live keys.
template <class Body>
void MaskedProducts::for_each_block(Body&& body) {
  const int64_t width = width_;
  const float* const centres = sample_.centres();
  const Matrix block{block_.reserve(block_keys_ * stride_), stride_};
  for (int64_t first = 0; first < sample_.live.count; first += block_keys_) {
    const int64_t count = std::min(block_keys_, sample_.live.count - first);
    const Matrix values = sample_.values(first, count);
    for (int64_t i = 0; i < count; ++i)
      for (int64_t c = 0; c < width; c += kLanes) {
        const IntVec seen = sample_.seen(first + i, c);
        store(block.row(i) + c, seen ? load(values.row(i) + c) - load(centres + c) : Vec{});
        store(block.row(i) + width + c, seen ? splat(1) : Vec{});
      }
    body(first, count, block);
  }
}

bool MaskedProducts::average(Matrix weights, int64_t queries) {
  const Matrix sums{sums_.reserve(queries * stride_), stride_};
  for_each_block([&](int64_t first, int64_t count, Matrix block) {
    multiply(queries, count, 2 * width_, weights.from_row(first).transposed(), block, sums,
             first > 0);
  });
  IntVec faint{};
  for (int64_t i = 0; i < queries; ++i)
    for (int64_t c = 0; c < width_; c += kLanes) {
      float *const top = sums.row(i) + c, *const bottom = top + width_;
      const IntVec observed = sample_.ever_seen(c);
      faint |= observed & ~(load(bottom) >= kFaintest);
      const Vec inverse = observed ? 1.f / load(bottom) : Vec{};
      store(top, observed ? load(top) * inverse : Vec{});
      store(bottom, inverse);
    }
  return !any(faint);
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
      float *const top = sums.row(i) + c, *const bottom = top + width_;
      const Vec top_grad = load(grads.row(i) + c) * load(bottom);
      store(bottom, -top_grad * load(top));
      store(top, top_grad);
    }
  const Matrix transposed{transposed_.reserve(2 * width_ * p_.tile_width), p_.tile_width};
  read_transposed({sums.data, DType::kFloat32, grad.rows, 2 * width_, stride_, 1}, 1, transposed);

  for_each_block([&](int64_t first, int64_t count, Matrix block) {
    multiply(count, 2 * width_, p_.tile_width, block, transposed, weight_grads.from_row(first),
             false);
    if (!value_grads.data) return;
    multiply(count, grad.rows, width_, weights.from_row(first), sums, block, false);
    for (int64_t i = 0; i < count; ++i)
      for (int64_t c = 0; c < width_; c += kLanes) {
        float* const to = value_grads.row(first + i) + c;
        store(to, load(to) + (sample_.seen(first + i, c) ? load(block.row(i) + c) : Vec{}));
      }
  });
}

}  // namespace fk::FK_ISA::attention
