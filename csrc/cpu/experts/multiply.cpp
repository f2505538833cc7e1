#include "cpu/experts/multiply.h"

#include "cpu/experts/pack.h"

namespace fk::FK_ISA {
namespace {

// One pass multiplies [kPassRows, kPassSteps] words by kRightWords words, which stay in the L2
// cache.
constexpr int64_t kPassRows = 384, kPassSteps = 256, kRightWords = 256 * 256;
constexpr int64_t kLeftWords = (kPassRows + 32) * (kPassSteps + 32);
// With few rows, a pass reads long stretches of the weight: 16 whole rows, or 4,096 of each.
constexpr int64_t kStreamedRows = 16, kDotDepth = 4096;
static_assert(kFewRows * Tile::stride_for(kDotDepth) <= kLeftWords);

// Kept for the thread's lifetime, since fresh pages would cost more than a small product.
struct Workspace {
  Buffer<float> left{kLeftWords}, right{kRightWords};
};

Workspace& workspace() {
  static thread_local Workspace space;
  return space;
}

// The micro-kernel over all of c. The columns from j on are at b.words + j * column_words.
template <class Arithmetic>
void fill_tiles(const LeftWords& a, const RightWords& b, int64_t column_words, int64_t steps,
                const Matrix& c, bool add) {
  for (int64_t i = 0; i < c.rows; i += kTileRows) {
    const LeftWords left{a.words + i * a.stride, a.stride, a.advance};
    with_constant<kTileRows>(c.rows - i, [&](auto rows) {
      for (int64_t j = 0; j < c.columns; j += kTileColumns) {
        const RightWords right{b.words + j * column_words, b.advance};
        const int64_t columns = std::min<int64_t>(kTileColumns, c.columns - j);
        with_constant<kTileVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
          outer_products<Arithmetic, decltype(rows)::value, decltype(vectors)::value>(
              left, right, steps, c.row(i) + j, c.stride, columns, add);
        });
      }
    });
  }
}

template <class Arithmetic>
void multiply_packed(Product product, const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  const bool a_turned = product == Product::kWeightGrad, b_turned = product == Product::kOutput;
  const bool streamed = product == Product::kInputGrad && a.rows <= kFewRows;
  const int64_t depth = a_turned ? a.rows : a.columns;
  const int64_t pass_depth = streamed ? kStreamedRows : kPassSteps * Arithmetic::kDepth;
  Workspace& space = workspace();

  for_each_part({0, c.rows}, kPassRows, [&](Range rows) {
    const Matrix a_rows = a_turned ? a.columns_in(rows) : a.rows_in(rows), c_rows = c.rows_in(rows);
    for_each_part({0, depth}, pass_depth, [&](Range summed) {
      const int64_t steps = ceil_div(summed.count, Arithmetic::kDepth);
      const bool started = add || summed.first > 0;
      const LeftWords left =
          pack_left<Arithmetic>(a_turned ? a_rows.rows_in(summed) : a_rows.columns_in(summed),
                                a_turned, space.left.data());
      const Matrix right = b_turned ? b.columns_in(summed) : b.rows_in(summed);

      // A streamed float32 weight is read in place, as far as it fills whole vectors.
      const int64_t direct =
          streamed && b.dtype == DType::kFloat32 ? c.columns / kLanes * kLanes : 0;
      if (direct > 0)
        fill_tiles<Arithmetic>(left, {right.row(0), right.stride}, 1, steps,
                               c_rows.columns_in({0, direct}), started);
      if (direct == c.columns) return;

      const int64_t widest = kRightWords / steps / kTileColumns * kTileColumns;
      for_each_part({direct, c.columns - direct}, widest, [&](Range columns) {
        pack_right<Arithmetic>(b_turned ? right.rows_in(columns) : right.columns_in(columns),
                               b_turned, space.right.data());
        fill_tiles<Arithmetic>(left, {space.right.data(), kTileColumns}, steps, steps,
                               c_rows.columns_in(columns), started);
      });
    });
  });
}

// a @ b.T for a few rows, where transposing the weight would cost more than the product.
void multiply_by_dots(const Matrix& a, const Matrix& b, const Matrix& c, bool add) {
  for_each_part({0, a.columns}, kDotDepth, [&](Range summed) {
    const LeftWords left = pack_left<Floats>(a.columns_in(summed), false, workspace().left.data());
    with_float_type(b.dtype, [&](auto type) {
      using T = decltype(type);
      for (int64_t j = 0; j < c.columns; j += kTileVectors)
        for (int64_t i = 0; i < c.rows; i += kTileRows)
          with_constant<kTileRows>(c.rows - i, [&](auto rows) {
            dot_products<T, decltype(rows)::value>({left.words + i * left.stride, left.stride, 1},
                                                   b.row<T>(j) + summed.first, b.stride,
                                                   summed.count, c.row(i) + j, c.stride,
                                                   c.columns - j, add || summed.first > 0);
          });
    });
  });
}

}  // namespace

void multiply(Product product, const Matrix& a, const Matrix& b, const Matrix& c,
              [[maybe_unused]] DType dtype, bool add) {
  if (c.rows == 0 || c.columns == 0) return;
  if (a.rows == 0 || a.columns == 0) {
    for (int64_t i = 0; i < c.rows && !add; ++i) std::fill_n(c.row(i), c.columns, 0.f);
    return;
  }
  const bool few = a.rows <= kFewRows;
  // Each dot product ends in a sum across lanes, which only a long one pays for.
  if (product == Product::kOutput && few && a.rows * kLanes <= a.columns)
    return multiply_by_dots(a, b, c, add);
#ifdef __AVX512F__
  if (dtype == DType::kBFloat16 && !few && BFloat16Pairs::is_faster())
    return multiply_packed<BFloat16Pairs>(product, a, b, c, add);
#endif
  multiply_packed<Floats>(product, a, b, c, add);
}

}  // namespace fk::FK_ISA
