// With empty="mean", the channels that a sample never observed. Each weighs all Lk values evenly.
#pragma once

#include "cpu/attention/tile.h"

namespace fk::FK_ISA::attention {

template <int kVectors>
class Means {
  using Tile = attention::Tile<kVectors>;
  using Row = typename Tile::Row;

 public:
  Means(const Problem& problem, const Sample& sample, const Tile& tile)
      : p_(problem), sample_(sample), tile_(tile) {}

  // Sets these channels of `results` [C].
  void average(Row* results) {
    if (read_for_ != sample_.index) read_values();
    for_each_channel([&](int64_t c, int64_t n) {
      Row total{};
      for (int64_t first = 0; first < terms_; first += kSumBlock) {
        Row part{};
        for (int64_t i = first; i < std::min(terms_, first + kSumBlock); ++i)
          FK_EACH_VECTOR(v) part[v] += kept(i, c, v) ? splat(values_[n * terms_ + i]) : Vec{};
        FK_EACH_VECTOR(v) total[v] += part[v];
      }
      FK_EACH_VECTOR(v) results[c][v] = total[v] / float(terms_);
    });
  }

  // Takes in one tile's gradient [C], the first of its sample unless `add`.
  void differentiate(const Row* grads, bool add) {
    float* const sums = grads_.reserve(sample_.empty_channels * terms_);
    for_each_channel([&](int64_t c, int64_t n) {
      for (int64_t i = 0; i < terms_; ++i) {
        Vec total{};
        FK_EACH_VECTOR(v) total += kept(i, c, v) ? grads[c][v] : Vec{};
        sums[n * terms_ + i] = reduce_sum(total) + (add ? sums[n * terms_ + i] : 0);
      }
    });
  }

  // The gradient of the values [Lk, C], which is 0 in the other channels.
  Matrix value_grads(Scratch<float>& scratch) const {
    const int64_t width = padded(p_.channels);
    const Matrix all{scratch.reserve(p_.keys * width), width};
    std::fill_n(all.data, p_.keys * width, 0.f);
    for_each_channel([&](int64_t c, int64_t n) {
      for (int64_t key = 0; key < p_.keys; ++key)
        all.row(key)[c] = grads_[n * terms_ + std::min(key, terms_ - 1)] / p_.keys;
    });
    return all;
  }

 private:
  // Calls body(channel, its number among the empty ones).
  template <class Body>
  void for_each_channel(Body&& body) const {
    for (int64_t c = 0, n = 0; c < p_.channels; ++c)
      if (sample_.is_empty(c)) body(c, n++);
  }

  FK_INLINE IntVec kept(int64_t key, int64_t c, int v) const {
    return p_.dropout.active ? tile_.keeps(tile_.dropout_key(key, c), v) : ~IntVec{};
  }

  void read_values() {
    read_for_ = sample_.index;
    const Slice value = p_.values_of(sample_.index);
    const int64_t count = sample_.empty_channels;
    float* const terms = values_.reserve(count * terms_);
    int64_t* const offsets = offsets_.reserve(count);
    double* const sums = sums_.reserve(count);
    for_each_channel(
        [&](int64_t c, int64_t n) { offsets[n] = c * value.column_stride, sums[n] = 0; });
    with_float_type(value.dtype, [&](auto type) {
      for (int64_t key = 0; key < p_.keys; ++key) {
        const auto* const row = static_cast<decltype(type)*>(value.data) + key * value.row_stride;
        for (int64_t n = 0; n < count; ++n) {
          const float found = to_float(row[offsets[n]]);
          if (terms_ > 1) terms[n * terms_ + key] = found;
          sums[n] += found;
        }
      }
    });
    for (int64_t n = 0; n < count && terms_ == 1; ++n) terms[n] = sums[n] / p_.keys;
  }

  const Problem& p_;
  const Sample& sample_;
  const Tile& tile_;
  // Without dropout, one term is enough to hold a channel's mean.
  const int64_t terms_ = p_.dropout.active ? p_.keys : 1;
  int64_t read_for_ = -1;
  Scratch<float> values_, grads_;  // [empty channels, terms_]
  Scratch<int64_t> offsets_;
  Scratch<double> sums_;
};

}  // namespace fk::FK_ISA::attention
