// Each channel's softmax over its own cells, for one tile of queries. Each lane is a query.
#pragma once

#include "cpu/attention/cells.h"
#include "cpu/attention/tile.h"

namespace fk::FK_ISA::attention {

template <int kVectors>
class CellSoftmax {
  using Tile = attention::Tile<kVectors>;
  using Row = typename Tile::Row;

 public:
  CellSoftmax(const Problem& problem, Sample& sample, Tile& tile)
      : cells(problem, sample), p_(problem), sample_(sample), tile_(tile) {}

  // [C]: each channel's weighted mean, less its centre. That of an empty channel is 0.
  template <bool kDropout>
  Row* average() {
    cells.list();
    Row* const averages = averages_ = Tile::rows(sum_memory_, 2 * p_.channels);
    Row* const denominators = denominators_ = averages + p_.channels;
    bool* const has_own_max = has_own_max_.reserve(p_.channels);
    sum_blocks(averages, 2 * p_.channels, [&](const Range& slots, Row* to, bool adds) {
      add_block<kDropout>(slots, to, to + p_.channels, adds);
    });
    for (int64_t c = 0; c < p_.channels; ++c) {
      has_own_max[c] = !sample_.is_empty(c) && underflows(denominators[c]);
      if (has_own_max[c]) {
        const Sums sums = sum_with_own_max<kDropout>(c);
        FK_EACH_VECTOR(v) averages[c][v] = sums.numerator[v];
        FK_EACH_VECTOR(v) denominators[c][v] = sums.denominator[v];
      }
      FK_EACH_VECTOR(v) {
        denominators[c][v] = denominators[c][v] == 0.f ? splat(1) : denominators[c][v];
        averages[c][v] /= denominators[c][v];
      }
    }
    return averages;
  }

  // After average(), turns the output's gradient [C] into what differentiate() takes.
  void divide_by_denominators(Row* grads) const {
    for (int64_t c = 0; c < p_.channels; ++c) FK_EACH_VECTOR(v) grads[c][v] /= denominators_[c][v];
  }

  // Sets the gradient of one block's scores: over a key's cells, the sum of
  // weight * grad * (value - the average). Adds to each cell's gradient, unless that is null.
  template <bool kDropout>
  void differentiate(const Range block, const Row* grads, Row* score_grads, float* cell_grads) {
    std::memset(score_grads, 0, block.count() * sizeof(Row));
    for_each_channel([&](int64_t c, auto weight) {
      differentiate_run<kDropout>(block, c, weight, grads[c], score_grads, cell_grads);
    });
  }

  Cells cells;

 private:
  struct Sums {
    Row numerator, denominator;
  };

  // The weights that all channels share, and those against one channel's own maximum.
  struct SharedWeights {
    const Row* weights;
    FK_INLINE Vec operator()(int64_t slot, int v) const { return weights[slot][v]; }
  };
  struct OwnWeights {
    const Row* scores;
    const Row& highest;
    FK_INLINE Vec operator()(int64_t slot, int v) const {
      return exp(scores[slot][v] - highest[v]);
    }
  };

  Row& channel_max(int64_t c) { return Tile::rows(channel_maxima_, p_.channels)[c]; }
  OwnWeights own_weight(int64_t c) { return {tile_.scores(), channel_max(c)}; }

  // total [count] = the sum over the blocks of what body(slots, to, adds) writes or adds.
  template <class Body>
  void sum_blocks(Row* total, int64_t count, Body&& body) {
    p_.team.sum(sample_.live.count, cells.blocks, {Tile::matrix(total), count, Tile::kWidth},
                group_sums_, [&](const Range& slots, int64_t, Matrix to, bool adds) {
                  body(slots, reinterpret_cast<Row*>(to.data), adds);
                });
  }

  template <bool kDropout>
  __attribute__((noinline)) void add_block(const Range slots, Row* numerators, Row* denominators,
                                           bool adds) {
    const SharedWeights weight{tile_.weights(slots.end)};
    for (int64_t c = 0; c < p_.channels; ++c) {
      Sums sums{};
      if (adds) {
        FK_EACH_VECTOR(v) sums.numerator[v] = numerators[c][v];
        FK_EACH_VECTOR(v) sums.denominator[v] = denominators[c][v];
      }
      add_run<kDropout>(slots.index, c, weight, sums);
      FK_EACH_VECTOR(v) numerators[c][v] = sums.numerator[v];
      FK_EACH_VECTOR(v) denominators[c][v] = sums.denominator[v];
    }
  }

  // Calls body(channel, the weights that average() took for it).
  template <class Body>
  FK_INLINE void for_each_channel(Body&& body) {
    const SharedWeights shared{tile_.weights()};
    for (int64_t c = 0; c < p_.channels; ++c)
      has_own_max_[c] ? body(c, own_weight(c)) : body(c, shared);
  }

  static FK_INLINE bool underflows(const Row& denominator) {
    IntVec too_small{};
    FK_EACH_VECTOR(v) too_small |= denominator[v] < kLeastDenominator;
    return any(too_small);
  }

  template <bool kDropout>
  __attribute__((noinline)) Sums sum_with_own_max(int64_t c) {
    const OwnWeights weight = own_weight(c);
    Row& highest = channel_max(c);
    FK_EACH_VECTOR(v) highest[v] = splat(-kInfinity);
    for (int64_t block = 0; block < cells.blocks; ++block)
      for (auto [i, end] = cells.run(block, c); i < end; ++i)
        FK_EACH_VECTOR(v) highest[v] = max(weight.scores[cells.slots[i]][v], highest[v]);
    Sums sums{};
    for (int64_t block = 0; block < cells.blocks; ++block)
      add_run<kDropout>(block, c, weight, sums);
    return sums;
  }

  template <bool kDropout, class Weight>
  FK_INLINE void add_run(int64_t block, int64_t c, const Weight weight, Sums& sums) const {
    const int32_t* const slots = cells.slots.data();
    const float* const values = cells.values.data();
    const Cells::Run run = cells.run(block, c);
    for (int64_t first = run.first; first < run.end; first += kSumBlock) {
      Sums part{};
      for (int64_t i = first, end = std::min(run.end, first + kSumBlock); i < end; ++i) {
        const int64_t slot = slots[i];
        const uint32_t key = kDropout ? tile_.dropout_key(sample_.live[slot], c) : 0;
        FK_EACH_VECTOR(v) {
          const Vec own = weight(slot, v), numerator = part.numerator[v] + own * values[i];
          part.numerator[v] = kept<kDropout>(key, v) ? numerator : part.numerator[v];
          part.denominator[v] += own;
        }
      }
      FK_EACH_VECTOR(v) sums.numerator[v] += part.numerator[v];
      FK_EACH_VECTOR(v) sums.denominator[v] += part.denominator[v];
    }
  }

  template <bool kDropout, class Weight>
  FK_INLINE void differentiate_run(const Range& block, int64_t c, const Weight weight,
                                   const Row& grads, Row* __restrict score_grads,
                                   float* cell_grads) const {
    const int32_t* const slots = cells.slots.data();
    const float* const values = cells.values.data();
    Row grad, average;
    FK_EACH_VECTOR(v) grad[v] = grads[v], average[v] = averages_[c][v];
    for (auto [i, end] = cells.run(block.index, c); i < end; ++i) {
      const int64_t slot = slots[i];
      const Vec value = splat(values[i]);
      const uint32_t key = kDropout ? tile_.dropout_key(sample_.live[slot], c) : 0;
      Vec value_grad{};
      FK_EACH_VECTOR(v) {
        const IntVec stays = kept<kDropout>(key, v);
        const Vec share = weight(slot, v) * grad[v];
        score_grads[slot - block.first][v] += share * ((stays ? value : Vec{}) - average[v]);
        value_grad += stays ? share : Vec{};
      }
      if (cell_grads) cell_grads[i] += reduce_sum(value_grad);
    }
  }

  template <bool kDropout>
  FK_INLINE IntVec kept(uint32_t key, int v) const {
    return kDropout ? tile_.keeps(key, v) : ~IntVec{};
  }

  const Problem& p_;
  const Sample& sample_;
  Tile& tile_;
  Row *averages_ = nullptr, *denominators_ = nullptr;  // [C]
  Scratch<Vec> sum_memory_, channel_maxima_;
  Scratch<float> group_sums_;
  Scratch<bool> has_own_max_;  // [C]: whether the channel underflowed
};

}  // namespace fk::FK_ISA::attention
