// A score's gradient is the sum over its key's cells of weight * grad * (value - the average).
#include "cpu/attention/gradient.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/masked.h"
#include "cpu/attention/tile.h"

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
      sample_.load(b);
      has_value_grads_ = has_cell_grads_ = false;
      for (int64_t head = task.heads.first; head < task.heads.end; ++head) run_head(task, head);
      if (to_.value.needed) write_value_grads(task);
    }
  }

 private:
  void run_head(const Task& task, int64_t head) {
    const int64_t b = sample_.index, live = sample_.live.count, width = padded(p_.head_dim);
    const Matrix keys = read_rows(p_.head_of(p_.key, b, head), sample_.live, keys_);
    const Matrix key_grads{key_grads_.reserve(to_.key.needed ? live * width : 0), width};
    for (int64_t tile = task.tiles.first; tile < task.tiles.end; ++tile) {
      tile_.weigh(keys, queries_.get(b, head, tile), head, tile);
      const Matrix score_grads = differentiate(p_.output_tile(grad_, b, head, tile));
      if (to_.query.needed) add_query_grads(task, head, tile, keys, score_grads);
      if (!to_.key.needed) continue;
      const Slice queries = p_.tile_of(p_.head_of(p_.query, b, head), tile);
      multiply(live, queries.rows, width, score_grads, read_rows(queries, {queries.rows}, rows_),
               key_grads, tile > task.tiles.first);
    }
    if (!to_.key.needed) return;
    const int64_t group = to_.shared_key ? task.samples.index : 0;
    const Tensor part = to_.key.part(group * to_.split.tile_parts + task.tiles.index);
    write_rows(key_grads, p_.scale, sample_.live, p_.head_of(part, b, head),
               to_.shared_key && b > task.samples.first);
  }

  // A shared query's gradient is summed over the task's samples before it is written.
  void add_query_grads(const Task& task, int64_t head, int64_t tile, Matrix keys,
                       Matrix score_grads) {
    const bool shared = to_.shared_query;
    const int64_t b = sample_.index, place = shared ? head * p_.tiles + tile : 0;
    Row* const all = Tile::rows(query_grads_, (shared ? p_.heads * p_.tiles : 1) * p_.head_dim);
    const Matrix sums = Tile::matrix(all + place * p_.head_dim);
    multiply(p_.head_dim, sample_.live.count, Tile::kWidth, keys.transposed(), score_grads, sums,
             shared && b > task.samples.first);
    if (shared && b + 1 < task.samples.end) return;
    const Tensor part = to_.query.part(task.samples.index);
    write_transposed(sums, p_.scale, p_.tile_of(p_.head_of(part, b, head), tile));
  }

  // Returns the scores' gradient [live, tile_width], and adds to that of the values.
  Matrix differentiate(const Slice& grad) {
    Row* const score_grads = Tile::rows(score_grads_, sample_.live.count + 1);
    if (sample_.dense)
      through_dense(grad, score_grads);
    else if (masked_.average(Tile::matrix(tile_.weights), grad.rows))
      through_products(grad, score_grads);
    else if (p_.dropout.active)
      through_cells<true>(transposed(grad), score_grads);
    else
      through_cells<false>(transposed(grad), score_grads);
    return Tile::matrix(score_grads);
  }

  // [C, tile_width]
  Row* transposed(const Slice& grad) {
    Row* const grads = Tile::rows(grads_, padded(p_.channels));
    read_transposed(grad, p_.dropout.scale, Tile::matrix(grads));
    return grads;
  }

  void through_products(const Slice& grad, Row* score_grads) {
    const int64_t live = sample_.live.count;
    const Matrix values = to_.value.needed ? value_grads() : Matrix{};
    if (!has_value_grads_) std::fill_n(values.data, live * values.row_stride, 0.f);
    has_value_grads_ = true;
    Row* const weights = tile_.weights;
    masked_.differentiate(grad, Tile::matrix(weights), Tile::matrix(score_grads), values);
    // Their weighted mean is 0 but for rounding, which an offset in the keys would magnify.
    Row total;
    tile_.sum_over_keys(total, [&](int64_t i, int v) { return weights[i][v]; });
    FK_EACH_VECTOR(v) total[v] = 1.f / total[v];
    through_softmax(score_grads, total);
  }

  // From the gradient of the weights, whose sum is 1 / inverse_total, to that of the scores.
  void through_softmax(Row* grads, const Row& inverse_total) {
    const Row* const weights = tile_.weights;
    Row average;
    tile_.sum_over_keys(average, [&](int64_t i, int v) { return weights[i][v] * grads[i][v]; });
    FK_EACH_VECTOR(v) average[v] *= inverse_total[v];
    for (int64_t i = 0; i < sample_.live.count; ++i)
      FK_EACH_VECTOR(v) grads[i][v] = weights[i][v] * (grads[i][v] - average[v]);
  }

  void through_dense(const Slice& grad, Row* score_grads) {
    const int64_t live = sample_.live.count;
    Row* const weights = tile_.weights;
    if (to_.value.needed) {
      multiply(live, grad.rows, p_.channels, Tile::matrix(weights),
               read_rows(grad, {grad.rows}, rows_), value_grads(), has_value_grads_);
      has_value_grads_ = true;
    }
    multiply(live, p_.channels, Tile::kWidth, sample_.values, Tile::matrix(transposed(grad)),
             Tile::matrix(score_grads), false);
    Row one;
    FK_EACH_VECTOR(v) one[v] = splat(1);
    through_softmax(score_grads, one);
  }

  template <bool kDropout>
  void through_cells(const Row* grads, Row* score_grads) {
    const int64_t live = sample_.live.count;
    std::memset(score_grads, 0, (live + 1) * sizeof(Row));
    sample_.list_cells();
    if (to_.value.needed && !has_cell_grads_)
      std::fill_n(cell_grads_.reserve(sample_.cell_count), sample_.cell_count, 0.f);
    has_cell_grads_ = true;
    const Cell* const cells = sample_.cells.data();
    float* const cell_grads = to_.value.needed ? cell_grads_.data() : nullptr;
    const Dropout dropout = p_.dropout;
    const int64_t first_query = tile_.first_query;
    for (int64_t c = 0; c < p_.channels; ++c) {
      const Channel channel = sample_.channels[c];
      if (channel.first == channel.end || (channel.unobserved && !cell_grads)) continue;
      typename Tile::Softmax softmax;
      tile_.template soften<kDropout>(c, softmax);
      Row grad;
      FK_EACH_VECTOR(v) grad[v] = grads[c][v] / softmax.total[v];
      // Even weights do not depend on the scores, so their share goes to a spare row.
      Row* const to = channel.unobserved ? score_grads + live : score_grads;
      for (int64_t i = channel.first; i < channel.end; ++i) {
        const Cell cell = cells[i];
        const uint32_t key = kDropout ? tile_.dropout_key(channel, i, c) : 0;
        Vec value_grad{};
        FK_EACH_VECTOR(v) {
          const IntVec kept = kDropout ? dropout.keep(key, first_query + v * kLanes) : ~IntVec{};
          const Vec share = softmax.weights[cell.slot][v] * grad[v];
          to[cell.slot][v] += share * ((kept ? splat(cell.value) : Vec{}) - softmax.average[v]);
          value_grad += kept ? share : Vec{};
        }
        if (cell_grads) cell_grads[i] += reduce_sum(value_grad);
      }
    }
  }

  // [live, C], from the tiles that did not visit cells.
  Matrix value_grads() {
    const int64_t width = padded(p_.channels);
    return {value_grads_.reserve(sample_.live.count * width), width};
  }

  void write_value_grads(const Task& task) {
    const Tensor part = to_.value.part(task.heads.index * to_.split.tile_parts + task.tiles.index);
    const Slice to = Slice::of(part, sample_.index * part.stride[0], 1);
    if (has_cell_grads_)
      write_rows(sample_.spread_cell_grads(cell_grads_.data(), rows_), 1, {p_.keys}, to);
    if (has_value_grads_) write_rows(value_grads(), 1, sample_.live, to, has_cell_grads_);
  }

  const Problem& p_;
  In grad_;
  const Gradients& to_;
  Sample sample_{p_};
  QueryTiles queries_{p_};
  Tile tile_{p_, sample_};
  MaskedProducts masked_{p_, sample_};
  Scratch<float> keys_, key_grads_, value_grads_, cell_grads_, rows_;
  Scratch<Vec> grads_, score_grads_, query_grads_;
  bool has_value_grads_ = false, has_cell_grads_ = false;
};

}  // namespace
}  // namespace fk::FK_ISA::attention

namespace fk::FK_ISA {

void attend_backward(In grad, In query, In key, In value, In mask, In seed, In, In, In,
                     double scale, double dropout_p, bool mean, bool, bool, bool, Out query_grad,
                     Out key_grad, Out value_grad) {
  using namespace attention;
  if (grad.numel() == 0) {
    for (const Output* out : {&query_grad, &key_grad, &value_grad})
      std::fill_n(out->as<char>(), out->numel() * out->element_bytes(), 0);
    return;
  }
  const Problem problem{query, key, value, mask, {seed, dropout_p}, float(scale), mean};
  const Gradients gradients(problem, query_grad, key_grad, value_grad);
  problem.with_tile_vectors([&](auto vectors) {
    parallel_tasks(
        gradients.split.tasks(),
        [&] { return Backward<decltype(vectors)::value>(problem, grad, gradients); },
        [&](int64_t task, auto& backward) { backward.run(gradients.split.task(task)); });
  });
  for (const Gradient* gradient : {&gradients.query, &gradients.key, &gradients.value})
    gradient->finish();
}

}  // namespace fk::FK_ISA
