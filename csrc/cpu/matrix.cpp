#include "cpu/matrix.h"

#include "cpu/outer_products.h"

namespace fk::FK_ISA {
namespace {

// Full tiles of kRows rows, and then the rest in ever lower ones.
template <int kVectors, int kRows = std::min(8, kRegisters * 3 / 4 / kVectors)>
void multiply_panel(int64_t rows, int64_t inner, Matrix a, Matrix b, Matrix c, bool add) {
  int64_t i = 0;
  for (; i + kRows <= rows; i += kRows)
    outer_products<FloatWords, kRows, kVectors>({a.row(i), a.row_stride, a.column_stride},
                                                {b.data, b.row_stride}, inner, c.row(i),
                                                c.row_stride, kVectors * kLanes, add);
  if constexpr (kRows > 1)
    if (i < rows)
      multiply_panel<kVectors, std::min(4, kRows - 1)>(rows - i, inner, a.from_row(i), b,
                                                       c.from_row(i), add);
}

}  // namespace

void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c,
              bool add) {
  for (int64_t k = 0; k == 0 || k < inner; k += kSumBlock) {
    const Matrix left{a.data + k * a.column_stride, a.row_stride, a.column_stride};
    for (int64_t j = 0; j < columns; j += kTileColumns)
      with_constant<kTileVectors>(ceil_div(columns - j, kLanes), [&](auto vectors) {
        multiply_panel<decltype(vectors)::value>(rows, std::min(kSumBlock, inner - k), left,
                                                 {b.row(k) + j, b.row_stride},
                                                 {c.data + j, c.row_stride}, add || k > 0);
      });
  }
}

}  // namespace fk::FK_ISA
