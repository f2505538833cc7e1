#include "cpu/experts/multiply.h"

#include "cpu/experts/dot_products.h"
#include "cpu/experts/pack.h"
#include "cpu/experts/prefetch.h"

namespace fk::FK_ISA::experts {
namespace {

// A pass multiplies [kPassRows, kPassSteps] words by kRightWords, which stay in the L2 cache.
constexpr int64_t kPassRows = 528, kPassSteps = 256, kRightWords = 256 * panel_steps(kPassSteps);
constexpr int64_t kLeftWords = (kPassRows + 32) * (kPassSteps + 32);
constexpr int64_t kStripRows = 48, kPanelWordsInL1 = 4096;
// With few rows, a pass reads long stretches of the weight: 16 whole rows, or 4,096 of each.
constexpr int64_t kStreamedRows = 16, kDotDepth = 4096;
// Up to kLookaheadRows, waiting for a large weight would be much of a product's time. It is then
// packed in small parts, each fetched during the one before. A part that is cut across the weight's
// rows is twice as wide, since memory gives short stretches slowly.
constexpr int64_t kLookaheadRows = 264, kLargeWeight = 1 << 18,
                  kLookaheadWords = 64 * panel_steps(kPassSteps);
static_assert(kFewRows * ScratchMatrix::stride_for(kDotDepth) <= kLeftWords);

// Kept for the thread's lifetime, since fresh pages would cost more than a small product.
struct Workspace {
  Buffer<float> left{kLeftWords}, right{kRightWords};
};

Workspace& workspace() {
  static thread_local Workspace space;
  return space;
}

// What one pass multiplies. The right operand's columns from j on are at words + j * column_words.
template <class T>
struct Operands {
  int64_t steps;
  LeftWords a;
  RightOf<T> b;
  int64_t column_words;
};

// A pass goes through the result in strips of whole rows. Several tiles of a strip share a panel of
// the right operand if that stays in the L1 cache.
constexpr int64_t rows_in_strip(int64_t steps) {
  // Short sums wait for the result's memory, which is fastest along a few rows at a time. With
  // narrow vectors one tile would be too little work for a call.
  if (steps < 64) return kLanes < 16 ? 2 * kTileRows : kTileRows;
  return steps * kTileColumns <= kPanelWordsInL1 ? kStripRows : kTileRows;
}

// One pass, over these rows and columns of the result. Meanwhile `next` is fetched into the cache.
template <class Arithmetic, class T>
__attribute__((flatten)) void run_pass(const Operands<T>& in, const Result& whole, Range rows,
                                       Range columns, const Matrix& next,
                                       const Epilogue* epilogue) {
  const Result result = whole.rows_in(rows).columns_in(columns);
  const bool narrows = result.out.is_16_bits();
  const Matrix& target = result.out ? result.out : result.sums;
  const int64_t tiles = ceil_div(rows.count, kTileRows) * ceil_div(columns.count, kTileColumns);
  Prefetch prefetch(next, tiles * in.steps);
  prefetch.follow(target);
  if (result.out && result.add) prefetch.follow(result.sums);
  if (epilogue) prefetch.follow(epilogue->reads.rows_in(rows).columns_in(columns));

  alignas(64) float to_narrow[kStripRows * kTileColumns], wide_bias[kTileColumns];
  for_each_part({0, rows.count}, rows_in_strip(in.steps), [&](Range strip) {
    const LeftWords a{in.a.words + strip.first * in.a.stride, in.a.stride, in.a.advance};
    for (int64_t j = 0; j < columns.count; j += kTileColumns) {
      const int64_t width = std::min<int64_t>(kTileColumns, columns.count - j);
      const RightOf<T> b{in.b.words + j * in.column_words, in.b.advance};
      Panel<T> panel{strip.count, in.steps, width, a, b, to_narrow, kTileColumns, nullptr, 0};
      if (!narrows) panel.c = target.row(strip.first) + j, panel.c_stride = target.stride;
      if (result.add) {
        panel.addend = result.sums.row(strip.first) + j, panel.addend_stride = result.sums.stride;
      } else if (result.bias) {
        with_float_type(result.bias.dtype, [&](auto type) {
          convert(result.bias.row<decltype(type)>(0) + j, wide_bias, width);
        });
        panel.addend = wide_bias;
      }
      prefetch.move_to(strip.first, j);
      multiply_panel<Arithmetic>(panel, prefetch);
      if (narrows)
        with_float_type(target.dtype, [&](auto type) {
          auto* const out = target.row<decltype(type)>(strip.first) + j;
          const int64_t stride = target.stride;
          for (int64_t i = 0; i < strip.count; ++i)
            convert(to_narrow + i * kTileColumns, out + i * stride, width);
        });
    }
    if (epilogue) epilogue->run({rows.first + strip.first, strip.count}, columns);
  });
}

template <class Arithmetic>
void multiply_packed(Product product, const Matrix& a, const Matrix& b, const Result& result,
                     const Epilogue* epilogue) {
  const bool a_turned = product == Product::kWeightGrad, b_turned = product == Product::kOutput;
  const bool streamed = product == Product::kInputGrad && a.rows <= kFewRows;
  const int64_t depth = a_turned ? a.rows : a.columns, width = result.sums.columns;
  const int64_t pass_depth =
      streamed ? kStreamedRows : even_part(depth, kPassSteps * Arithmetic::kDepth, 32);
  const bool looks_ahead = !a_turned && a.rows <= kLookaheadRows && depth * width >= kLargeWeight;
  // A streamed weight is read in place, as far as it fills whole vectors, or in 16 bits whole
  // tiles.
  const bool wide = b.dtype == DType::kFloat32;
  const int64_t unit = wide ? kLanes : kTileColumns;
  const int64_t in_place = streamed && (wide || looks_ahead) ? width / unit * unit : 0;
  const auto part_of_b = [&](Range summed, Range columns) {
    return b_turned ? b.columns_in(summed).rows_in(columns) : b.rows_in(summed).columns_in(columns);
  };
  // The part of the weight that is read after this one. The last is followed by the caller's next.
  const auto part_after = [&](Range summed, Range columns) {
    if (!looks_ahead) return Matrix{};
    const Range beside{columns.end(), std::min(columns.count, width - columns.end())};
    const Range below{summed.end(), std::min(pass_depth, depth - summed.end())};
    if (beside.count > 0 && !streamed) return part_of_b(summed, beside);
    if (below.count > 0) return part_of_b(below, {0, columns.count});
    return part_of_b({0, std::min(pass_depth, depth)}, {width, columns.count});
  };
  const int64_t right_words = !looks_ahead ? kRightWords : kLookaheadWords * (b_turned ? 1 : 2);
  Workspace& space = workspace();

  for_each_part({0, result.sums.rows}, kPassRows, [&](Range rows) {
    const Matrix a_rows = a_turned ? a.columns_in(rows) : a.rows_in(rows);
    for_each_part({0, depth}, pass_depth, [&](Range summed) {
      const int64_t steps = ceil_div(summed.count, Arithmetic::kDepth);
      const Result term = result.for_term(summed, depth);
      const Epilogue* const by_strips = summed.end() == depth && !streamed ? epilogue : nullptr;
      const LeftWords left =
          pack_left<Arithmetic>(a_turned ? a_rows.rows_in(summed) : a_rows.columns_in(summed),
                                a_turned, space.left.data());
      if (in_place > 0)
        with_float_type(b.dtype, [&](auto type) {
          using T = decltype(type);
          run_pass<Floats, T>({steps, left, {b.row<T>(summed.first), b.stride}, 1}, term, rows,
                              {0, in_place}, part_after(summed, {0, in_place}), nullptr);
        });
      if (in_place == width) return;

      const int64_t widest = right_words / panel_steps(steps) / kEpilogueColumns * kEpilogueColumns;
      const Operands<float> packed{
          steps, left, {space.right.data(), kTileColumns}, panel_steps(steps)};
      for_each_part({in_place, width - in_place}, widest, [&](Range columns) {
        pack_right<Arithmetic>(part_of_b(summed, columns), b_turned, space.right.data());
        run_pass<Arithmetic>(packed, term, rows, columns, part_after(summed, columns), by_strips);
      });
    });
  });
  if (epilogue && streamed) epilogue->run({0, a.rows}, {0, width});
}

// a @ b.T for a few rows, where transposing the weight would cost more than the product.
void multiply_by_dots(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  for_each_part({0, a.columns}, kDotDepth, [&](Range summed) {
    const LeftWords left = pack_left<Floats>(a.columns_in(summed), false, workspace().left.data());
    with_float_type(b.dtype, [&](auto type) {
      using T = decltype(type);
      const int64_t gap = ceil_div(c.columns, kTileVectors);
      for (int64_t j = 0; j < gap; ++j)
        for (int64_t i = 0; i < c.rows; i += kTileRows)
          with_constant<kTileRows>(c.rows - i, [&](auto rows) {
            dot_products<T, decltype(rows)::value>(
                {left.words + i * left.stride, left.stride, 1}, b.row<T>(j) + summed.first,
                b.stride, summed.count, c.row(i) + j, c.stride, gap, ceil_div(c.columns - j, gap),
                add || summed.first > 0);
          });
    });
  });
}

}  // namespace

void multiply(Product product, const Matrix& a, const Matrix& b, const Result& result,
              [[maybe_unused]] DType dtype, const Epilogue* epilogue) {
  const Matrix& sums = result.sums;
  if (sums.rows == 0 || sums.columns == 0) return;
  const bool few = a.rows <= kFewRows, no_terms = a.rows == 0 || a.columns == 0;
  // Each dot product ends in a sum across lanes, which only a long one pays for.
  if (no_terms || (product == Product::kOutput && few && a.rows * kLanes <= 2 * a.columns)) {
    for (int64_t i = 0; i < sums.rows && !result.add; ++i) {
      if (result.bias)
        copy(result.bias, sums.rows_in({i, 1}));
      else if (no_terms)
        std::fill_n(sums.row(i), sums.columns, 0.f);
    }
    if (!no_terms) multiply_by_dots(a, b, sums, result.add || result.bias);
    if (result.out) copy(sums, result.out);
    if (epilogue) epilogue->run({0, sums.rows}, {0, sums.columns});
    return;
  }
#ifdef __AVX512F__
  if (dtype == DType::kBFloat16 && !few && BFloat16Pairs::is_faster())
    return multiply_packed<BFloat16Pairs>(product, a, b, result, epilogue);
#endif
  multiply_packed<Floats>(product, a, b, result, epilogue);
}

}  // namespace fk::FK_ISA::experts
