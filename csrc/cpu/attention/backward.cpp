#include "cpu/attention/cell_softmax.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/masked.h"
#include "cpu/attention/means.h"
#include "cpu/gradient.h"

namespace fk::FK_ISA::attention {
namespace {

struct Gradients {
  Gradients(const Problem& p, Out query_grad, Out key_grad, Out value_grad)
      : shared_query(p.query.size[0] < p.batch),
        shared_key(p.key.size[0] < p.batch),
        split(p,
              shared_query || shared_key ? affordable(32, shared_query * query_grad.numel() +
                                                              shared_key * key_grad.numel())
                                         : p.batch,
              affordable(8, key_grad.numel() + value_grad.numel())),
        query(query_grad, shared_query ? split.groups : 0),
        key(key_grad, shared_key             ? split.groups * split.tile_parts
                      : split.tile_parts > 1 ? split.tile_parts
                                             : 0),
        value(value_grad, split.cuts() > 1 ? split.cuts() : 0) {}

  // How many parts of this many elements are worth their memory.
  static int64_t affordable(int64_t most, int64_t elements) {
    return std::clamp<int64_t>((4 << 20) / (elements + 1), 2, most);
  }

  const bool shared_query, shared_key;
  const Split split;
  const Gradient query, key, value;
};

// One thread's share of the backward pass.
template <int kVectors>
class Backward {
  using Tile = attention::Tile<kVectors>;
  using Row = typename Tile::Row;

 public:
  Backward(const Problem& problem, In grad, const Gradients& gradients)
      : p_(problem), grad_(grad), to_(gradients) {}

  void run(const Task& task) {
    for (int64_t b = task.samples.first; b < task.samples.end; ++b) {
      sample_.move_to(b);
      has_value_grads_ = has_cell_grads_ = false;
      for (int64_t head = task.heads.first; head < task.heads.end; ++head) run_head(task, head);
      if (to_.value.needed) write_value_grads(task);
    }
  }

 private:
  // Where the gradient of one tile's scores goes.
  struct GradTargets {
    Matrix keys, key_grads;  // [live, d]
    Matrix queries;          // [query_count, d]
    Matrix query_grads;      // [d, tile_width]
    int64_t query_count;
    bool adds_to_keys, adds_to_queries;
  };

  void run_head(const Task& task, int64_t head) {
    const int64_t b = sample_.index, live = sample_.live.count, width = padded(p_.head_dim);
    const Matrix keys = read_rows(p_.head_of(p_.key, b, head), sample_.live, keys_, p_.team);
    const Matrix key_grads{key_grads_.reserve(to_.key.needed ? live * width : 0), width};
    // A shared query's gradient is summed over the task's samples before it is written.
    const bool shared = to_.shared_query;
    Row* const all_sums =
        Tile::rows(query_grads_, (shared ? p_.heads * p_.tiles : 1) * p_.head_dim);
    for (int64_t tile = task.tiles.first; tile < task.tiles.end; ++tile) {
      const Slice queries = p_.tile_of(p_.head_of(p_.query, b, head), tile);
      const Matrix sums =
          Tile::matrix(all_sums + (shared ? head * p_.tiles + tile : 0) * p_.head_dim);
      const Matrix rows =
          to_.key.needed ? read_rows(queries, {queries.rows}, query_rows_) : Matrix{};
      tile_.score(keys, queries_.get(b, head, tile), head, tile);
      differentiate(p_.output_tile(grad_, b, head, tile),
                    {keys, key_grads, rows, sums, queries.rows, tile > task.tiles.first,
                     shared && b > task.samples.first});
      if (!to_.query.needed || (shared && b + 1 < task.samples.end)) continue;
      const Tensor part = to_.query.part(task.samples.index);
      write_transposed(sums, p_.scale, p_.tile_of(p_.head_of(part, b, head), tile));
    }
    if (!to_.key.needed) return;
    const int64_t group = to_.shared_key ? task.samples.index : 0;
    const Tensor part = to_.key.part(group * to_.split.tile_parts + task.tiles.index);
    write_rows(key_grads, p_.scale, sample_.live, p_.head_of(part, b, head),
               to_.shared_key && b > task.samples.first, p_.team);
  }

  // Carries the scores' gradient on to the queries and keys, in even blocks of the live keys.
  // score_grads(a block's slots, the member of the team) forms it.
  template <class ScoreGrads>
  void propagate(int64_t blocks, const GradTargets& to, ScoreGrads&& score_grads) {
    const Total total{to.query_grads, to_.query.needed ? p_.head_dim : 0, Tile::kWidth,
                      to.adds_to_queries};
    p_.team.sum(sample_.live.count, blocks, total, group_sums_,
                [&](const Range& slots, int64_t member, Matrix query_grads, bool adds) {
                  const Matrix grads = Tile::matrix(score_grads(slots, member));
                  if (to_.query.needed)
                    multiply(p_.head_dim, slots.count(), Tile::kWidth,
                             to.keys.from_row(slots.first).transposed(), grads, query_grads, adds);
                  if (to_.key.needed)
                    multiply(slots.count(), to.query_count, padded(p_.head_dim), grads, to.queries,
                             to.key_grads.from_row(slots.first), to.adds_to_keys);
                });
  }

  void differentiate(const Slice& grad, const GradTargets& targets) {
    if (sample_.form == Form::kDense)
      through_dense(grad, targets);
    else if (sample_.form == Form::kProducts &&
             masked_.average(Tile::matrix(tile_.weights()), grad.rows))
      through_products(grad, targets);
    else if (p_.dropout.active)
      through_cells<true>(grad, targets);
    else
      through_cells<false>(grad, targets);
  }

  // [C, tile_width]
  Row* transposed(const Slice& grad) {
    Row* const grads = Tile::rows(grads_, p_.channels);
    read_transposed(grad, p_.dropout.scale, Tile::matrix(grads));
    return grads;
  }

  void through_products(const Slice& grad, const GradTargets& targets) {
    Row* const weights = tile_.weights();
    Row* const grads = Tile::rows(score_grads_, sample_.live.count);
    masked_.differentiate(grad, Tile::matrix(weights), Tile::matrix(grads),
                          to_.value.needed ? value_grads() : Matrix{});
    through_exponential(grads, Row{}, targets);
  }

  // The scores' gradient is weight * (the weight's gradient - `average`).
  void through_exponential(Row* grads, const Row& average, const GradTargets& targets) {
    const Row* const weights = tile_.weights();
    propagate(ceil_div(sample_.live.count, kSumBlock), targets, [&](const Range slots, int64_t) {
      for (int64_t i = slots.first; i < slots.end; ++i)
        FK_EACH_VECTOR(v) grads[i][v] = weights[i][v] * (grads[i][v] - average[v]);
      return grads + slots.first;
    });
  }

  void through_dense(const Slice& grad, const GradTargets& targets) {
    const int64_t live = sample_.live.count;
    Row *const weights = tile_.softmax(), *const grads = Tile::rows(score_grads_, live);
    const Matrix values = sample_.all_values(), columns = Tile::matrix(transposed(grad));
    const Matrix rows = to_.value.needed ? read_rows(grad, {grad.rows}, rows_) : Matrix{};
    const Matrix sums = to_.value.needed ? value_grads() : Matrix{};
    p_.team.share(live, [&](const Range own) {
      if (to_.value.needed)
        multiply(own.count(), grad.rows, p_.channels, Tile::matrix(weights + own.first), rows,
                 sums.from_row(own.first), true);
      multiply(own.count(), p_.channels, Tile::kWidth, values.from_row(own.first), columns,
               Tile::matrix(grads + own.first), false);
    });
    Row average;
    tile_.sum_over_keys(average, [&](int64_t i, int v) { return weights[i][v] * grads[i][v]; });
    through_exponential(grads, average, targets);
  }

  template <bool kDropout>
  void through_cells(const Slice& grad, const GradTargets& targets) {
    softmax_.template average<kDropout>();
    const Cells& cells = softmax_.cells;
    Row* const grads = transposed(grad);
    float* cell_grads = nullptr;
    if (to_.value.needed) {
      cell_grads = cell_grads_.reserve(cells.room());
      if (!has_cell_grads_) std::fill_n(cell_grads, cells.room(), 0.f);
      if (sample_.has_means()) means_.differentiate(grads, has_cell_grads_);
      has_cell_grads_ = true;
    }
    softmax_.divide_by_denominators(grads);
    const int64_t longest = ceil_div(sample_.live.count, cells.blocks);
    Row* const all = Tile::rows(score_grads_, p_.team.size * longest);
    propagate(cells.blocks, targets, [&](const Range& slots, int64_t member) {
      Row* const score_grads = all + member * longest;
      softmax_.template differentiate<kDropout>(slots, grads, score_grads, cell_grads);
      return score_grads;
    });
  }

  // [live, C]: the sample's sum so far.
  Matrix value_grads() {
    const int64_t width = padded(p_.channels), size = sample_.live.count * width;
    float* const sums = value_grads_.reserve(size);
    if (!has_value_grads_) std::fill_n(sums, size, 0.f);
    has_value_grads_ = true;
    return {sums, width};
  }

  void write_value_grads(const Task& task) {
    const Tensor part = to_.value.part(task.heads.index * to_.split.tile_parts + task.tiles.index);
    const Slice to = Slice::of(part, sample_.index * part.stride[0], 1);
    if (has_cell_grads_) softmax_.cells.add_to(cell_grads_.data(), value_grads());
    if (sample_.has_means()) write_rows(means_.value_grads(rows_), 1, {p_.keys}, to);
    write_rows(value_grads(), 1, sample_.live, to, sample_.has_means(), p_.team);
  }

  const Problem& p_;
  In grad_;
  const Gradients& to_;
  Sample sample_{p_};
  QueryTiles queries_{p_};
  Tile tile_{p_, sample_};
  MaskedProducts masked_{p_, sample_};
  CellSoftmax<kVectors> softmax_{p_, sample_, tile_};
  Means<kVectors> means_{p_, sample_, tile_};
  Scratch<float> keys_, key_grads_, value_grads_, cell_grads_, rows_, query_rows_;
  Scratch<float> group_sums_;
  Scratch<Vec> grads_, score_grads_, query_grads_;
  bool has_value_grads_ = false, has_cell_grads_ = false;
};

}  // namespace
}  // namespace fk::FK_ISA::attention

namespace fk::FK_ISA {

void attend_backward(In grad, In query, In key, In value, In mask, In seed, In, In, In, In,
                     double scale, double dropout_p, bool mean, bool, bool, bool, Out query_grad,
                     Out key_grad, Out value_grad) {
  using namespace attention;
  if (grad.numel() == 0) {
    for (const Output* out : {&query_grad, &key_grad, &value_grad})
      std::fill_n(out->as<char>(), out->numel() * out->element_bytes(), 0);
    return;
  }
  Problem problem{query, key, value, mask, {seed, dropout_p}, float(scale), mean};
  const Gradients gradients(problem, query_grad, key_grad, value_grad);
  run_tasks<Backward>(problem, gradients.split, grad, gradients);
  for (const Gradient* gradient : {&gradients.query, &gradients.key, &gradients.value})
    gradient->finish();
}

}  // namespace fk::FK_ISA
