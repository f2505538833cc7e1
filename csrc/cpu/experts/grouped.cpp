#include "cpu/experts/grouped.h"

#include "cpu/experts/expert_sums.h"
#include "cpu/experts/kernels.h"

namespace fk::FK_ISA::experts {
namespace {

constexpr int64_t kScratchFloats = kTallBlock * 512;

// The widest scratch for blocks of this height: few rows want long stretches of memory.
int64_t scratch_width(const Layout& layout, int64_t columns) {
  const int64_t fitting = kScratchFloats / std::max<int64_t>(layout.tallest, 32) / 256 * 256;
  return std::max<int64_t>(1, std::min(columns, even_part(columns, fitting, 64)));
}

}  // namespace

void multiply_rows(const Layout& layout, Product product, const Matrix& a, Weights weight,
                   Biases bias, const Matrix& out, DType dtype) {
  const std::vector<Piece> pieces = share_out(layout.blocks, out.columns, 128);
  const int64_t width = scratch_width(layout, out.columns);
  const auto make_scratch = [&] { return ScratchMatrix(layout.tallest, width); };
  parallel_tasks(pieces.size(), make_scratch, [&](int64_t task, const ScratchMatrix& scratch) {
    const Block& block = layout.blocks[pieces[task].owner];
    const Matrix matrix = matrix_of(weight, block.expert);
    for_each_part(pieces[task].columns, width, [&](Range columns) {
      const Result result{scratch.shaped(block.rows.count, columns.count), false,
                          out.rows_in(block.rows).columns_in(columns),
                          matrix_of(bias, block.expert).columns_in(columns)};
      const bool forward = product == Product::kOutput;
      multiply(product, a.rows_in(block.rows),
               forward ? matrix.rows_in(columns) : matrix.columns_in(columns), result, dtype);
    });
  });
}

void sum_gradients(const Layout& layout, const Matrix& grad, const Matrix& input,
                   const float* bias_factors, Out weight_grad, Out bias_grad, DType dtype) {
  // At this length a segment's partial sum is far smaller than the rows that it reads.
  const std::vector<Segment> segments = layout.segments(8 * std::min(grad.columns, input.columns));
  const ExpertSums weight_sums(weight_grad, segments), bias_sums(bias_grad, segments);
  if (!weight_sums && !bias_sums) return;

  // A piece's columns are those of `grad`, which are rows of the weight.
  const std::vector<Piece> pieces = share_out(segments, grad.columns, 48);
  const int64_t width = scratch_width(layout, input.columns);
  const int64_t height = std::clamp<int64_t>(round_up(kScratchFloats / width, 48), 48, kTallBlock);
  const bool narrowed = weight_grad.dtype != DType::kFloat32;
  const auto make_scratch = [&] {
    return ScratchMatrix(narrowed ? std::min(height, grad.columns) : 0, width);
  };
  parallel_tasks(pieces.size(), make_scratch, [&](int64_t task, const ScratchMatrix& scratch) {
    const int64_t number = pieces[task].owner;
    const Range blocks = segments[number].blocks;
    for_each_part(pieces[task].columns, height, [&](Range outputs) {
      for_each_part({0, weight_sums ? input.columns : 0}, width, [&](Range inputs) {
        const Result total =
            summing_to(weight_sums.of_segment(number).rows_in(outputs).columns_in(inputs), scratch);
        for (int64_t i = blocks.first; i < blocks.end(); ++i) {
          const Range rows = layout.blocks[i].rows;
          const Matrix left = grad.rows_in(rows).columns_in(outputs);
          multiply(Product::kWeightGrad, left, input.rows_in(rows).columns_in(inputs),
                   total.for_term({i - blocks.first, 1}, blocks.count), dtype);
          if (bias_sums && inputs.first == 0)
            add_rows(left, bias_factors ? bias_factors + rows.first : nullptr,
                     bias_sums.of_segment(number).row(0) + outputs.first);
        }
      });
    });
  });
  weight_sums.finish();
  bias_sums.finish();
}

}  // namespace fk::FK_ISA::experts

namespace fk::FK_ISA {

using namespace experts;

void grouped_product(In rows, Weights weight, Biases bias, In counts, In offsets, In, Implied,
                     Out out) {
  const Layout layout(counts, offsets, rows.size[0], kTallBlock);
  multiply_rows(layout, Product::kOutput, matrix_of(rows), weight, bias, matrix_of(out), out.dtype);
  layout.zero_unused(matrix_of(out));
}

void grouped_product_backward(In grad, In rows, Weights weight, Biases, In counts, In offsets, In,
                              Implied, Out rows_grad, Out weight_grad, Out bias_grad) {
  const Layout layout(counts, offsets, rows.size[0], kTallBlock);
  if (rows_grad.numel() > 0) {
    const Matrix out = matrix_of(rows_grad);
    multiply_rows(layout, Product::kInputGrad, matrix_of(grad), weight, {}, out, grad.dtype);
    layout.zero_unused(out);
  }
  sum_gradients(layout, matrix_of(grad), matrix_of(rows), nullptr, weight_grad, bias_grad,
                grad.dtype);
}

void add_weight_gradient(In grad, In rows, In total) {
  // An expert that was idle has untouched zero pages. Read first, they would be copied in small
  // pieces, at ten times the cost. Writing first gets huge pages.
  for (int64_t byte = 0; byte < total.numel() * total.element_bytes(); byte += 1 << 20)
    __atomic_fetch_or(total.as<char>() + byte, 0, __ATOMIC_RELAXED);

  constexpr int64_t kHeight = 96, kWidth = 2048;
  const int64_t down = ceil_div(total.size[0], kHeight), across = ceil_div(total.size[1], kWidth);
  const bool narrow = total.dtype != DType::kFloat32;
  const auto make_scratch = [&] { return ScratchMatrix(narrow ? kHeight : 0, kWidth); };
  parallel_tasks(down * across, make_scratch, [&](int64_t task, const ScratchMatrix& scratch) {
    const int64_t top = task / across * kHeight, left = task % across * kWidth;
    const Range outputs{top, std::min(kHeight, total.size[0] - top)};
    const Range inputs{left, std::min(kWidth, total.size[1] - left)};
    const Matrix own = matrix_of(total).rows_in(outputs).columns_in(inputs);
    Result sum = summing_to(own, scratch);
    if (narrow) copy(own, sum.sums);
    sum.add = true;
    multiply(Product::kWeightGrad, matrix_of(grad).columns_in(outputs),
             matrix_of(rows).columns_in(inputs), sum, grad.dtype);
  });
}

}  // namespace fk::FK_ISA
