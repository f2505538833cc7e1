#include "cpu/attention/cell_softmax.h"
#include "cpu/attention/kernels.h"
#include "cpu/attention/masked.h"
#include "cpu/attention/means.h"

namespace fk::FK_ISA::attention {
namespace {

// One thread's share of the forward pass.
template <int kVectors>
class Forward {
  using Tile = attention::Tile<kVectors>;
  using Row = typename Tile::Row;

 public:
  Forward(const Problem& problem, Out out) : p_(problem), out_(out) {}

  void run(const Task& task) {
    for (int64_t b = task.samples.first; b < task.samples.end; ++b) {
      sample_.move_to(b);
      for (int64_t head = task.heads.first; head < task.heads.end; ++head) {
        const Matrix keys = read_rows(p_.head_of(p_.key, b, head), sample_.live, keys_, p_.team);
        for (int64_t tile = task.tiles.first; tile < task.tiles.end; ++tile) {
          tile_.score(keys, queries_.get(b, head, tile), head, tile);
          const Slice to = p_.output_tile(out_, b, head, tile);
          if (sample_.form == Form::kDense)
            average_dense(to);
          else if (sample_.form == Form::kProducts &&
                   masked_.average(Tile::matrix(tile_.weights()), to.rows))
            masked_.write(to);
          else if (p_.dropout.active)
            average_cells<true>(to);
          else
            average_cells<false>(to);
        }
      }
    }
  }

 private:
  void average_dense(const Slice& to) {
    const bool in_place = to.dtype == DType::kFloat32 && to.columns % kLanes == 0;
    const int64_t width = padded(to.columns);
    const Matrix result = in_place ? Matrix{static_cast<float*>(to.data), to.row_stride}
                                   : Matrix{results_.reserve(to.rows * width), width};
    const int64_t live = sample_.live.count;
    const Matrix weights = Tile::matrix(tile_.softmax()), values = sample_.all_values();
    p_.team.sum(live, ceil_div(live, kSumBlock), {result, to.rows, to.columns}, group_sums_,
                [&](const Range& slots, int64_t, Matrix sum, bool adds) {
                  multiply(to.rows, slots.count(), to.columns,
                           weights.from_row(slots.first).transposed(), values.from_row(slots.first),
                           sum, adds);
                });
    if (!in_place) write_rows(result, 1, {to.rows}, to);
  }

  template <bool kDropout>
  void average_cells(const Slice& to) {
    Row* const result = softmax_.template average<kDropout>();
    const float* const centres = sample_.centres();
    for (int64_t c = 0; c < p_.channels; ++c) FK_EACH_VECTOR(v) result[c][v] += centres[c];
    if (sample_.has_means()) means_.average(result);
    write_transposed(Tile::matrix(result), p_.dropout.scale, to);
  }

  const Problem& p_;
  Out out_;
  Sample sample_{p_};
  QueryTiles queries_{p_};
  Tile tile_{p_, sample_};
  MaskedProducts masked_{p_, sample_};
  CellSoftmax<kVectors> softmax_{p_, sample_, tile_};
  Means<kVectors> means_{p_, sample_, tile_};
  Scratch<float> keys_, results_, group_sums_;
};

}  // namespace
}  // namespace fk::FK_ISA::attention

namespace fk::FK_ISA {

void attend(In query, In key, In value, In mask, In seed, double scale, double dropout_p, bool mean,
            Out out, Out, Out, Out, Out) {
  using namespace attention;
  if (out.numel() == 0) return;
  Problem problem{query, key, value, mask, {seed, dropout_p}, float(scale), mean};
  const Split split(problem, problem.batch, problem.heads * problem.tiles);
  run_tasks<Forward>(problem, split, out);
}

}  // namespace fk::FK_ISA
