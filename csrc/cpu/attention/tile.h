// The weights of one tile of queries on one sample's live keys. Each lane is a query.
#pragma once

#include "cpu/attention/sample.h"
#include "cpu/simd_math.h"

// A loop over the vectors of a tile, whose values should stay in registers.
#define FK_EACH_VECTOR(v) _Pragma("GCC unroll 4") for (int v = 0; v < kVectors; ++v)

namespace fk::FK_ISA::attention {

// Each head's queries, scaled and transposed a tile at a time. Shared ones are read only once.
class QueryTiles {
 public:
  explicit QueryTiles(const Problem& problem) : p_(problem) {
    const int64_t count = shared_ ? p_.heads * p_.tiles : 1;
    tiles_.reserve(count * size_);
    std::fill_n(ready_.reserve(count), count, false);
  }

  // [d, tile_width]
  Matrix get(int64_t sample, int64_t head, int64_t tile) {
    const int64_t place = shared_ ? head * p_.tiles + tile : 0;
    const Matrix found{tiles_.data() + place * size_, p_.tile_width};
    if (!ready_[place])
      read_transposed(p_.tile_of(p_.head_of(p_.query, sample, head), tile), p_.scale, found);
    ready_[place] = shared_;
    return found;
  }

 private:
  const Problem& p_;
  const bool shared_ = p_.query.size[0] < p_.batch;
  const int64_t size_ = p_.head_dim * p_.tile_width;
  Scratch<float> tiles_;
  Scratch<bool> ready_;
};

template <int kVectors>
class Tile {
 public:
  static constexpr int kWidth = kVectors * kLanes;
  using Row = Vec[kVectors];

  static Matrix matrix(Row* rows) { return {reinterpret_cast<float*>(rows), kWidth}; }
  static Row* rows(Scratch<Vec>& scratch, int64_t count) {
    return reinterpret_cast<Row*>(scratch.reserve(count * kVectors));
  }

  Tile(const Problem& problem, const Sample& sample) : p_(problem), sample_(sample) {}

  // Scores each live key, and finds the highest score of each query.
  void score(Matrix keys, Matrix queries, int64_t head, int64_t tile) {
    keys_ = keys;
    queries_ = queries;
    first_query_ = tile * kWidth;
    first_hash_row_ = (sample_.index * p_.heads + head) * p_.keys * p_.channels;
    weighed_ = 0;
    scores_ = nullptr;
    const int64_t count = sample_.live.count;
    weights_ = rows(weight_memory_, count);
    Row* const maxima = rows(row_maxima_, p_.team.size);
    p_.team.share(count, [&](const Range& own) { score_slots(own, maxima[own.index]); });
    for (int64_t member = 1; member < std::min(p_.team.size, count); ++member)
      FK_EACH_VECTOR(v) maxima[0][v] = max(maxima[member][v], maxima[0][v]);
    // A lone thread turns a block's scores into weights just before it uses them, while they are in
    // its cache. A team does them all at once, since its members read each other's.
    if (p_.team.size > 1) weights();
  }

  // [live]: exp(score - the query's row maximum), at least for the slots before `end`.
  Row* weights(int64_t end) {
    if (end <= weighed_) return weights_;
    p_.team.share(end - weighed_, [&](const Range own) {
      Row *const rest = weights_ + weighed_, row_max;
      FK_EACH_VECTOR(v) row_max[v] = row_maxima_[v];
      for (int64_t i = own.first; i < own.end; ++i)
        FK_EACH_VECTOR(v) rest[i][v] = exp(rest[i][v] - row_max[v]);
    });
    weighed_ = end;
    return weights_;
  }
  Row* weights() { return weights(sample_.live.count); }

  // Divides the weights by their sum.
  Row* softmax() {
    Row *const all = weights(), total;
    sum_over_keys(total, [&](int64_t i, int v) { return all[i][v]; });
    FK_EACH_VECTOR(v) total[v] = 1.f / total[v];
    for (int64_t i = 0, count = sample_.live.count; i < count; ++i)
      FK_EACH_VECTOR(v) all[i][v] *= total[v];
    return all;
  }

  // [live]. The weights overwrote the scores, so they are formed again if a channel underflows.
  const Row* scores() {
    if (!scores_) {
      scores_ = rows(score_memory_, sample_.live.count);
      multiply(sample_.live.count, p_.head_dim, kWidth, keys_, queries_, matrix(scores_), false);
    }
    return scores_;
  }

  template <class Term>
  FK_INLINE void sum_over_keys(Row& total, Term&& term) const {
    const int64_t count = sample_.live.count;
    FK_EACH_VECTOR(v) total[v] = Vec{};
    for (int64_t first = 0; first < count; first += kSumBlock) {
      Row part = {};
      for (int64_t i = first, end = std::min(count, first + kSumBlock); i < end; ++i)
        FK_EACH_VECTOR(v) part[v] += term(i, v);
      FK_EACH_VECTOR(v) total[v] += part[v];
    }
  }

  // What dropout hashes with the query, for a channel at a key.
  FK_INLINE uint32_t dropout_key(int64_t key, int64_t c) const {
    return p_.dropout.row_key(first_hash_row_ + key * p_.channels + c);
  }
  // Which queries of vector v keep that cell.
  FK_INLINE IntVec keeps(uint32_t dropout_key, int v) const {
    return p_.dropout.keep(dropout_key, first_query_ + v * kLanes);
  }

 private:
  void score_slots(const Range slots, Row& highest) const {
    constexpr int64_t kScoreBlock = 96;
    Row* const scores = weights_;
    FK_EACH_VECTOR(v) highest[v] = splat(-kInfinity);
    for (int64_t first = slots.first; first < slots.end; first += kScoreBlock) {
      const int64_t end = std::min(slots.end, first + kScoreBlock);
      multiply(end - first, p_.head_dim, kWidth, keys_.from_row(first), queries_,
               matrix(scores + first), false);
      Row row_max;  // a copy that no call outlives, so that it stays in registers
      FK_EACH_VECTOR(v) row_max[v] = highest[v];
      for (int64_t i = first; i < end; ++i)
        FK_EACH_VECTOR(v) row_max[v] = max(scores[i][v], row_max[v]);
      FK_EACH_VECTOR(v) highest[v] = row_max[v];
    }
  }

  const Problem& p_;
  const Sample& sample_;
  Matrix keys_{}, queries_{};
  Row *weights_ = nullptr, *scores_ = nullptr;
  int64_t weighed_ = 0, first_query_ = 0, first_hash_row_ = 0;
  Scratch<Vec> weight_memory_, score_memory_;
  Scratch<Vec> row_maxima_;  // a row for each member of the team; the first ends up the highest
};

}  // namespace fk::FK_ISA::attention
