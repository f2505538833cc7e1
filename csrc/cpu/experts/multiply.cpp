#include "cpu/experts/multiply.h"

#include "cpu/experts/pack.h"

namespace fk::FK_ISA::experts {
namespace {

// A pass multiplies [kPassRows, kPassSteps] words by kRightWords, which stay in the L2 cache.
constexpr int64_t kPassRows = 528, kPassSteps = 256, kRightWords = 256 * 256;
constexpr int64_t kLeftWords = (kPassRows + 32) * (kPassSteps + 32);
// With few rows, a pass reads long stretches of the weight: 16 whole rows, or 4,096 of each.
constexpr int64_t kStreamedRows = 16, kDotDepth = 4096;
// Up to kLookaheadRows, waiting for a large weight would be much of a product's time. It is then
// packed in small parts, each fetched during the one before. A part that is cut across the weight's
// rows is twice as wide, since memory gives short stretches slowly.
constexpr int64_t kLookaheadRows = 264, kLargeWeight = 1 << 18, kLookaheadWords = 64 * kPassSteps;
static_assert(kFewRows * Tile::stride_for(kDotDepth) <= kLeftWords);

// Kept for the thread's lifetime, since fresh pages would cost more than a small product.
struct Workspace {
  Buffer<float> left{kLeftWords}, right{kRightWords};
};

Workspace& workspace() {
  static thread_local Workspace space;
  return space;
}

// Sends float32 sums to these rows and columns of result.out.
__attribute__((flatten)) void deliver(const float* sums, int64_t stride, const Result& result,
                                      Range rows, Range columns) {
  const int64_t out_stride = result.out.stride;
  with_float_type(result.out.dtype, [&](auto type) {
    auto* const out = result.out.row<decltype(type)>(rows.first) + columns.first;
    for_each_vector(columns.count, [&](int64_t j, int64_t n) {
      Vec bias{};
      if (result.bias)
        with_float_type(result.bias.dtype, [&](auto bias_type) {
          bias = load(result.bias.row<decltype(bias_type)>(0) + columns.first + j, n);
        });
      for (int64_t i = 0; i < rows.count; ++i)
        store(out + i * out_stride + j, load(sums + i * stride + j, n) + bias, n);
    });
  });
}

void deliver_all(const Result& result) {
  const Matrix& sums = result.sums;
  if (result.out) deliver(sums.row(0), sums.stride, result, {0, sums.rows}, {0, sums.columns});
}

void prefetch_for_writing(const Matrix& out, Range rows, Range columns) {
  const int64_t size = out.element_bytes();
  for (int64_t i = rows.first; i < rows.end(); ++i)
    for (int64_t byte = columns.first * size; byte < columns.end() * size; byte += 64)
      __builtin_prefetch(out.data + i * out.stride * size + byte, 1);
}

// The micro-kernel over a whole result. The columns from j on are at b.words + j * column_words.
// Meanwhile `next` is fetched into the cache.
template <class Arithmetic, class T>
__attribute__((flatten)) void fill_tiles(const LeftWords& a, const RightOf<T>& b,
                                         int64_t column_words, int64_t steps, const Result& result,
                                         const Matrix& next) {
  const Matrix& sums = result.sums;
  Lookahead lookahead(
      next, ceil_div(sums.rows, kTileRows) * ceil_div(sums.columns, kTileColumns) * steps);
  alignas(64) float passing[kTileRows * kTileColumns];
  const bool passes = result.out && !result.add;
  const int64_t stride = passes ? kTileColumns : sums.stride;
  for_each_part({0, sums.rows}, kTileRows, [&](Range rows) {
    const LeftWords left{a.words + rows.first * a.stride, a.stride, a.advance};
    for_each_part({0, sums.columns}, kTileColumns, [&](Range columns) {
      const RightOf<T> right{b.words + columns.first * column_words, b.advance};
      float* const tile = passes ? passing : sums.row(rows.first) + columns.first;
      if (result.out) prefetch_for_writing(result.out, rows, columns);
      with_constant<kTileRows>(rows.count, [&](auto height) {
        const auto fill = [&](auto vectors) {
          fill_tile<Arithmetic, decltype(height)::value, decltype(vectors)::value>(
              left, right, steps, tile, stride, columns.count, result.add, lookahead);
        };
        if constexpr (std::is_same_v<T, float>)
          with_constant<kTileVectors>(ceil_div(columns.count, kLanes), fill);
        else  // read in place, which is only done for whole tiles
          fill(std::integral_constant<int, kTileVectors>{});
      });
      if (result.out) deliver(tile, stride, result, rows, columns);
    });
  });
}

template <class Arithmetic>
void multiply_packed(Product product, const Matrix& a, const Matrix& b, const Result& result) {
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
      const Result term = result.rows_in(rows).for_term(summed, depth);
      const LeftWords left =
          pack_left<Arithmetic>(a_turned ? a_rows.rows_in(summed) : a_rows.columns_in(summed),
                                a_turned, space.left.data());
      if (in_place > 0)
        with_float_type(b.dtype, [&](auto type) {
          const RightOf<decltype(type)> right{b.row<decltype(type)>(summed.first), b.stride};
          fill_tiles<Floats>(left, right, 1, steps, term.columns_in({0, in_place}),
                             part_after(summed, {0, in_place}));
        });
      if (in_place == width) return;

      const int64_t widest = right_words / steps / kTileColumns * kTileColumns;
      for_each_part({in_place, width - in_place}, widest, [&](Range columns) {
        pack_right<Arithmetic>(part_of_b(summed, columns), b_turned, space.right.data());
        fill_tiles<Arithmetic>(left, RightWords{space.right.data(), kTileColumns}, steps, steps,
                               term.columns_in(columns), part_after(summed, columns));
      });
    });
  });
}

// a @ b.T for a few rows, where transposing the weight would cost more than the product.
void multiply_by_dots(const Matrix& a, const Matrix& b, const Result& result) {
  const Matrix& c = result.sums;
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
                result.add || summed.first > 0);
          });
    });
  });
  deliver_all(result);
}

}  // namespace

void multiply(Product product, const Matrix& a, const Matrix& b, const Result& result,
              [[maybe_unused]] DType dtype) {
  const Matrix& sums = result.sums;
  if (sums.rows == 0 || sums.columns == 0) return;
  if (a.rows == 0 || a.columns == 0) {
    for (int64_t i = 0; i < sums.rows && !result.add; ++i)
      std::fill_n(sums.row(i), sums.columns, 0.f);
    return deliver_all(result);
  }
  const bool few = a.rows <= kFewRows;
  // Each dot product ends in a sum across lanes, which only a long one pays for.
  if (product == Product::kOutput && few && a.rows * kLanes <= 2 * a.columns)
    return multiply_by_dots(a, b, result);
#ifdef __AVX512F__
  if (dtype == DType::kBFloat16 && !few && BFloat16Pairs::is_faster())
    return multiply_packed<BFloat16Pairs>(product, a, b, result);
#endif
  multiply_packed<Floats>(product, a, b, result);
}

}  // namespace fk::FK_ISA::experts
