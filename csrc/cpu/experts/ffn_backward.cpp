#include <numeric>

#include "cpu/experts/expert_sums.h"
#include "cpu/experts/ffn.h"
#include "cpu/experts/grouped.h"
#include "cpu/experts/kernels.h"
#include "cpu/gradient.h"
#include "cpu/routing/kernels.h"

namespace fk::FK_ISA::experts {
namespace {

struct Backward {
  const Ffn& ffn;
  Biases b2;
  const Matrix grad, x, saved;  // by row; `saved` is absent if nothing was kept
  const Matrix rows_grad;       // that of x, by row
  const Output weights_grad, w1_grad, b1_grad, w2_grad, b2_grad;

  bool wants_x() const { return rows_grad.rows > 0; }

  int64_t unit_groups() const { return ceil_div(ffn.hidden, kUnitGroup); }

  bool wants_below_w2() const {
    return wants_x() || weights_grad.numel() + w1_grad.numel() + b1_grad.numel() > 0;
  }

  void differentiate(const HiddenSlab& slab, const Matrix& x_rows, const Matrix& grad_rows,
                     const Matrix& group_sums, float* b1_sums) const {
    // Without its columns, the gradient is not carried back through w2.
    const Range carried{0, wants_below_w2() ? ffn.out_width : 0};
    slab.backward(x_rows, grad_rows.columns_in(carried), group_sums, b1_sums);
  }

  // A routing weight's gradient is grad . (hidden @ w2.T + b2). The first term is in `group_sums`,
  // as (grad @ w2) . hidden, so the experts' outputs are not needed.
  void finish_weights_grad(const Block& block, const Matrix& grad_rows,
                           const Matrix& group_sums) const {
    if (weights_grad.numel() == 0) return;
    for (int64_t i = 0; i < block.rows.count; ++i) {
      const float* const sums = group_sums.row(i);
      float total = std::accumulate(sums, sums + group_sums.columns, 0.f);
      if (b2) total += dot(grad_rows.rows_in({i, 1}), matrix_of(b2, block.expert));
      weights_grad.as<float>()[ffn.chunk.plan.choice_in(block.rows.first + i)] = total;
    }
  }

  void fused(const std::vector<Segment>& segments) const;
  void staged() const;
  void run() const;
};

void Backward::fused(const std::vector<Segment>& segments) const {
  const ExpertSums w1_sums(w1_grad, segments), b1_sums(b1_grad, segments);
  const ExpertSums w2_sums(w2_grad, segments), b2_sums(b2_grad, segments);

  struct Scratch {
    HiddenSlab slab;
    ScratchMatrix x, grad, x_grad, group_sums, w1_grad, w2_grad;
  };
  const auto make_scratch = [&] {
    const int64_t tallest = ffn.layout.tallest;
    const auto rows_to_narrow = [](Out grad) {
      return grad.dtype == DType::kFloat32 ? 0 : grad.size[1];
    };
    return Scratch{{ffn, saved, true},
                   {tallest, ffn.width},
                   {tallest, ffn.out_width},
                   {tallest, ffn.width},
                   {tallest, unit_groups()},
                   {rows_to_narrow(w1_grad), ffn.width},
                   {rows_to_narrow(w2_grad), ffn.hidden}};
  };

  // The longest first, so that no thread is left with a long one at the end.
  std::vector<int64_t> order(segments.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int64_t a, int64_t b) { return segments[a].rows.count > segments[b].rows.count; });

  parallel_tasks<Order::kAsListed>(order.size(), make_scratch, [&](int64_t task, Scratch& scratch) {
    const int64_t number = order[task];
    const Range blocks = segments[number].blocks;
    const Result w1_total = summing_to(w1_sums.of_segment(number), scratch.w1_grad);
    const Result w2_total = summing_to(w2_sums.of_segment(number), scratch.w2_grad);
    HiddenSlab& slab = scratch.slab;

    for (int64_t i = blocks.first; i < blocks.end(); ++i) {
      const Block& block = ffn.layout.blocks[i];
      const Result w1_term = w1_total.for_term({i - blocks.first, 1}, blocks.count);
      const Result w2_term = w2_total.for_term({i - blocks.first, 1}, blocks.count);
      const Matrix x_rows = scratch.x.shaped(block.rows.count, ffn.width);
      const Matrix grad_rows = scratch.grad.shaped(block.rows.count, ffn.out_width);
      const Result x_total{scratch.x_grad.shaped(block.rows.count, ffn.width), false,
                           wants_x() ? rows_grad.rows_in(block.rows) : Matrix{}};
      const Matrix group_sums = scratch.group_sums.shaped(block.rows.count, unit_groups());
      copy(x.rows_in(block.rows), x_rows);
      copy(grad.rows_in(block.rows), grad_rows);

      for_each_part({0, ffn.hidden}, ffn.slab_units, [&](Range units) {
        slab.move_to(block, units);
        differentiate(slab, x_rows, grad_rows, group_sums, b1_sums.of_segment(number).row(0));
        if (w2_sums)
          multiply(Product::kWeightGrad, grad_rows, slab.hidden(), w2_term.columns_in(units),
                   ffn.dtype);
        for (int half = 0; half < ffn.halves; ++half) {
          const Matrix z_grad = slab.preactivations(half);
          const Range own = ffn.preactivations_of(units, half);
          if (w1_sums)
            multiply(Product::kWeightGrad, z_grad, x_rows, w1_term.rows_in(own), ffn.dtype);
          if (wants_x())
            multiply(Product::kInputGrad, z_grad, matrix_of(ffn.w1, block.expert).rows_in(own),
                     x_total.for_term(own, ffn.halves * ffn.hidden), ffn.dtype);
        }
      });

      if (b2_sums)
        add_rows(grad_rows, &ffn.row_weights[block.rows.first], b2_sums.of_segment(number).row(0));
      finish_weights_grad(block, grad_rows, group_sums);
    }
  });

  for (const ExpertSums* sums : {&w1_sums, &b1_sums, &w2_sums, &b2_sums}) sums->finish();
}

void Backward::staged() const {
  const Layout& layout = ffn.layout;
  const std::vector<Piece> pieces = share_out(layout.blocks, ffn.hidden, 2 * kUnitGroup);
  const auto for_each_slab = [&](auto&& body) {
    const auto make_scratch = [&] { return HiddenSlab(ffn, saved, true); };
    parallel_tasks(pieces.size(), make_scratch, [&](int64_t task, HiddenSlab& slab) {
      const Block& block = layout.blocks[pieces[task].owner];
      for_each_part(pieces[task].columns, ffn.slab_units, [&](Range units) {
        slab.move_to(block, units);
        body(slab, block);
      });
    });
  };
  const auto sum_second_layer = [&](In hidden) {
    sum_gradients(layout, grad, matrix_of(hidden), ffn.row_weights.data(), w2_grad, b2_grad,
                  ffn.dtype);
  };
  const bool wants_w2 = w2_grad.numel() > 0;

  // At most two matrices of the hidden layer's size exist at once. So beside saved pre-activations,
  // the hidden layer comes and goes before their gradient does.
  if (saved) {
    const Temporary hidden({layout.rows, ffn.hidden}, ffn.dtype);
    if (wants_w2)
      for_each_slab([&](const HiddenSlab& slab, const Block&) {
        slab.restore_hidden();
        copy(slab.hidden(), slab.part_of(matrix_of(hidden), 0));
      });
    sum_second_layer(hidden);
  }
  const Temporary z_grad({layout.rows, ffn.halves * ffn.hidden}, ffn.dtype);
  {  // The hidden layer is freed before the rows' gradient is touched.
    const Temporary hidden({saved ? 0 : layout.rows, ffn.hidden}, ffn.dtype);
    const Temporary group_sums({layout.rows, unit_groups()});
    for_each_slab([&](const HiddenSlab& slab, const Block& block) {
      differentiate(slab, x.rows_in(block.rows), grad.rows_in(block.rows),
                    matrix_of(group_sums).rows_in(block.rows), nullptr);
      for (int half = 0; half < ffn.halves; ++half)
        copy(slab.preactivations(half), slab.part_of(matrix_of(z_grad), half));
      if (!saved && wants_w2) copy(slab.hidden(), slab.part_of(matrix_of(hidden), 0));
    });
    parallel_for(layout.blocks.size(), layout.tallest * ffn.out_width, [&](int64_t i) {
      const Block& block = layout.blocks[i];
      finish_weights_grad(block, grad.rows_in(block.rows),
                          matrix_of(group_sums).rows_in(block.rows));
    });
    if (!saved) sum_second_layer(hidden);
  }
  sum_gradients(layout, matrix_of(z_grad), x, nullptr, w1_grad, b1_grad, ffn.dtype);
  if (wants_x())
    multiply_rows(layout, Product::kInputGrad, matrix_of(z_grad), ffn.w1, {}, rows_grad, ffn.dtype);
}

void Backward::run() const {
  std::fill_n(weights_grad.as<float>(), weights_grad.numel(), 0.f);  // for the dropped choices
  const std::vector<Segment> segments = ffn.layout.segments(shortest_segment(ffn.w1, ffn.w2));
  int64_t most_rows = 0;
  for (const Segment& segment : segments) most_rows = std::max(most_rows, segment.rows.count);
  ffn.fuses(most_rows) ? fused(segments) : staged();
}

}  // namespace

}  // namespace fk::FK_ISA::experts

namespace fk::FK_ISA {

using namespace experts;

void ffn_backward(In grad, In x, In weights, Weights w1, Biases b1, Weights w2, Biases b2, In slots,
                  In counts, In offsets, In choices, In seed, In preactivations, double dropout_p,
                  const std::string& activation, Implied, Out x_grad, Out weights_grad, Out w1_grad,
                  Out b1_grad, Out w2_grad, Out b2_grad) {
  const TokenChunks chunks({slots, counts, offsets, choices}, shortest_segment(w1, w2));
  const bool wants_x = x_grad.numel() > 0;
  const Temporary rows_grad({wants_x ? chunks.most_rows() : 0, x.size[1]}, x_grad.dtype);
  // The first chunk's sums go to part 0, to which each later chunk's part 1 is added.
  const int64_t parts = chunks.count() > 1 ? 2 : 0;
  const Gradient sums[] = {{w1_grad, parts}, {b1_grad, parts}, {w2_grad, parts}, {b2_grad, parts}};
  for (int64_t number = 0; number < chunks.count(); ++number) {
    const TokenChunk chunk = chunks[number];
    const Ffn ffn(chunk, x, weights, w1, b1, w2, seed, dropout_p, activation, grad.dtype);
    const auto part = [&](int i) { return Output{sums[i].part(number > 0)}; };
    const Matrix saved = chunk.rows_of(matrix_of(preactivations));
    const Backward pass{ffn,
                        b2,
                        ffn.gathered(grad),
                        ffn.gathered(x),
                        saved,
                        matrix_of(rows_grad),
                        chunk.part_of(weights_grad),
                        part(0),
                        part(1),
                        part(2),
                        part(3)};
    pass.run();
    if (wants_x) sum_choices(rows_grad, {}, chunk.plan.slots, chunk.part_of(x_grad));
    if (number > 0)
      for (const Gradient& sum : sums) sum.finish();
  }
}

}  // namespace fk::FK_ISA
