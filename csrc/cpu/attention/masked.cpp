#include "cpu/attention/masked.h"

namespace fk::FK_ISA::attention {

// The constants are cycles, for a forward and a backward pass together.
bool MaskedProducts::worthwhile() const {
  const double tiles = p_.heads * p_.tiles, vectors = double(p_.tile_width) / kLanes;
  const double rows = std::min(p_.queries, p_.tile_width);
  const double by_cells = sample_.observed * (25 + tiles * (5 + 3.5 * vectors));
  const double by_products =
      double(sample_.live.count) * width_ * (0.5 + tiles * (0.6 + 2 * rows / kLanes + vectors));
  // The cells' sums cancel exactly for a channel with a lone observation, and these do not.
  const bool filled = sample_.observed >= 4 * p_.channels;
  return !p_.dropout.active && p_.has_channel_mask() && filled && by_products < by_cells;
}

Matrix MaskedProducts::read_values(int64_t first, int64_t count) {
  return read_rows(p_.values_of(sample_.index), {count, sample_.live.indices + first}, rows_);
}

// As Sample::centre does. Returns false if an unobserved channel has to give its mean.
bool MaskedProducts::find_centres() {
  float *const lowest = lowest_.reserve(width_), *const highest = centres_.reserve(width_);
  std::fill_n(lowest, width_, kInfinity);
  std::fill_n(highest, width_, -kInfinity);
  bool settled = false;  // once every channel has both signs, all centres are 0
  for (int64_t first = 0; first < sample_.live.count && !settled; first += block_keys_) {
    const int64_t count = std::min(block_keys_, sample_.live.count - first);
    const Matrix values = read_values(first, count);
    settled = true;
    for (int64_t c = 0; c < width_; c += kLanes) {
      Vec low = load(lowest + c), high = load(highest + c);
      for (int64_t i = 0; i < count; ++i) {
        const Vec found = load(values.row(i) + c), x = abs(found) < kInfinity ? found : Vec{};
        const IntVec seen = sample_.seen(first + i, c);
        low = seen ? min(x, low) : low;
        high = seen ? max(x, high) : high;
      }
      store(lowest + c, low);
      store(highest + c, high);
      settled &= !any(((low > 0.f) | (high < 0.f)) & (lane_numbers() < int32_t(p_.channels - c)));
    }
  }
  for (int64_t c = 0; c < width_; c += kLanes) {
    const Vec low = load(lowest + c), high = load(highest + c);
    store(highest + c, low == kInfinity ? Vec{} : low > 0.f ? low : min(high, Vec{}));
  }
  return !p_.mean || std::count(lowest, lowest + p_.channels, kInfinity) == 0;
}

// Calls body(first slot, count, [centred values | mask]) for each block of live keys.
template <class Body>
void MaskedProducts::for_each_block(Body&& body) {
  const int64_t width = width_;
  const float* const centres = centres_.data();
  const Matrix block{block_.reserve(block_keys_ * stride_), stride_};
  for (int64_t first = 0; first < sample_.live.count; first += block_keys_) {
    const int64_t count = std::min(block_keys_, sample_.live.count - first);
    const Matrix values = read_values(first, count);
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
  if (prepared_ != sample_.index) usable_ = worthwhile() && find_centres();
  prepared_ = sample_.index;
  if (!usable_) return false;

  const Matrix sums{sums_.reserve(queries * stride_), stride_};
  for_each_block([&](int64_t first, int64_t count, Matrix block) {
    multiply(queries, count, 2 * width_, weights.from_row(first).transposed(), block, sums,
             first > 0);
  });
  IntVec faint{};
  for (int64_t i = 0; i < queries; ++i)
    for (int64_t c = 0; c < width_; c += kLanes) {
      float *const top = sums.row(i) + c, *const bottom = top + width_;
      const IntVec observed = load(&lowest_[c]) < kInfinity;
      faint |= observed & ~(load(bottom) >= kFaintest);
      const Vec inverse = observed ? 1.f / load(bottom) : Vec{};
      store(top, observed ? load(top) * inverse : Vec{});
      store(bottom, inverse);
    }
  return !any(faint);
}

void MaskedProducts::write(const Slice& to) {
  const Matrix sums{sums_.data(), stride_};
  for (int64_t i = 0; i < to.rows; ++i)
    for (int64_t c = 0; c < width_; c += kLanes)
      store(sums.row(i) + c, load(sums.row(i) + c) + load(&centres_[c]));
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
