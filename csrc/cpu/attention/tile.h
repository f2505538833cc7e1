// The softmaxes of one tile of queries over one sample's live keys. Each lane is a query.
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
  const int64_t size_ = padded(p_.head_dim) * p_.tile_width;
  Scratch<float> tiles_;
  Scratch<bool> ready_;
};

template <int kVectors>
class Tile {
 public:
  static constexpr int kWidth = kVectors * kLanes;
  using Row = Vec[kVectors];

  // A channel's softmax is weights[cell.slot] / total, and `average` is its result less its centre.
  struct Softmax {
    const Row* weights;
    Row total, average;
  };

  static Matrix matrix(Row* rows) { return {reinterpret_cast<float*>(rows), kWidth}; }
  static Row* rows(Scratch<Vec>& scratch, int64_t count) {
    return reinterpret_cast<Row*>(scratch.reserve(count * kVectors));
  }

  Tile(const Problem& problem, const Sample& sample) : p_(problem), sample_(sample) {}

  // Scores each live key, and weighs it against the highest score of its query.
  void weigh(Matrix keys, Matrix queries, int64_t head, int64_t tile) {
    const int64_t count = sample_.live.count;
    first_query = tile * kWidth;
    first_hash_row_ = (sample_.index * p_.heads + head) * p_.keys * p_.channels;
    Row* const scores = scores_ = rows(score_memory_, count);
    Row* const shared = weights = sample_.dense ? scores : rows(weight_memory_, count);
    multiply(count, p_.head_dim, kWidth, keys, queries, matrix(scores), false);

    Row peak;
    FK_EACH_VECTOR(v) peak[v] = splat(-kInfinity);
    for (int64_t i = 0; i < count; ++i) FK_EACH_VECTOR(v) peak[v] = max(scores[i][v], peak[v]);
    for (int64_t i = 0; i < count; ++i)
      FK_EACH_VECTOR(v) shared[i][v] = exp(scores[i][v] - peak[v]);
    if (!sample_.dense) return;

    Row total;
    sum_over_keys(total, [&](int64_t i, int v) { return shared[i][v]; });
    FK_EACH_VECTOR(v) total[v] = 1.f / total[v];
    for (int64_t i = 0; i < count; ++i) FK_EACH_VECTOR(v) shared[i][v] *= total[v];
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

  // For a channel that has cells. The shared weights serve unless they have all but vanished.
  template <bool kDropout>
  FK_INLINE void soften(int64_t c, Softmax& softmax) {
    const Channel& channel = sample_.channels[c];
    // A lone cell must weigh exactly 1 for its score to get no gradient; centring does as much.
    bool own = channel.unobserved || (kDropout && channel.end - channel.first == 1);
    while (true) {
      softmax.weights = own ? weigh_alone(channel) : weights;
      sum_cells<kDropout>(c, softmax);
      Vec faintest = softmax.total[0];
      FK_EACH_VECTOR(v) faintest = min(softmax.total[v], faintest);
      if (own || !any(faintest < kFaintest)) break;
      own = true;
    }
    FK_EACH_VECTOR(v) softmax.average[v] /= softmax.total[v];
  }

  FK_INLINE uint32_t dropout_key(const Channel& channel, int64_t i, int64_t c) const {
    return p_.dropout.row_key(first_hash_row_ + sample_.key_of(channel, i) * p_.channels + c);
  }

  // [live]: exp(score - the query's peak). For a dense sample they are divided by their sum.
  Row* weights = nullptr;
  int64_t first_query = 0;

 private:
  template <bool kDropout>
  FK_INLINE void sum_cells(int64_t c, Softmax& softmax) const {
    const Channel& channel = sample_.channels[c];
    const Cell* const cells = sample_.cells.data();
    FK_EACH_VECTOR(v) softmax.total[v] = softmax.average[v] = Vec{};
    for (int64_t first = channel.first; first < channel.end; first += kSumBlock) {
      Row top = {}, bottom = {};
      for (int64_t i = first, end = std::min(channel.end, first + kSumBlock); i < end; ++i) {
        const Row& weight = softmax.weights[cells[i].slot];
        const Vec value = splat(cells[i].value);
        const uint32_t key = kDropout ? dropout_key(channel, i, c) : 0;
        FK_EACH_VECTOR(v) {
          const Vec sum = top[v] + weight[v] * value;
          top[v] = !kDropout ? sum : p_.dropout.keep(key, first_query + v * kLanes) ? sum : top[v];
          bottom[v] += weight[v];
        }
      }
      FK_EACH_VECTOR(v) {
        softmax.average[v] += top[v];
        softmax.total[v] += bottom[v];
      }
    }
  }

  // Weights against the channel's own peak, at its cells' slots.
  __attribute__((noinline)) const Row* weigh_alone(const Channel& channel) {
    Row* const own = rows(own_memory_, std::max<int64_t>(sample_.live.count, 1));
    if (channel.unobserved) {
      FK_EACH_VECTOR(v) own[0][v] = splat(1);
      return own;
    }
    const Cell *const first = &sample_.cells[channel.first], *const end = first + (channel.end -
                                                                                   channel.first);
    Row peak;
    FK_EACH_VECTOR(v) peak[v] = splat(-kInfinity);
    for (const Cell* cell = first; cell < end; ++cell)
      FK_EACH_VECTOR(v) peak[v] = max(scores_[cell->slot][v], peak[v]);
    for (const Cell* cell = first; cell < end; ++cell)
      FK_EACH_VECTOR(v) own[cell->slot][v] = exp(scores_[cell->slot][v] - peak[v]);
    return own;
  }

  const Problem& p_;
  const Sample& sample_;
  Row* scores_ = nullptr;
  int64_t first_hash_row_ = 0;
  Scratch<Vec> score_memory_, weight_memory_, own_memory_;
};

}  // namespace fk::FK_ISA::attention
