#include "cpu/matrix.h"

#include "cpu/product.h"

namespace fk::FK_ISA {

void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c,
              bool add) {
  for (int64_t k = 0; k == 0 || k < inner; k += kSumBlock)
    for (int64_t j = 0; j < columns; j += kTileColumns)
      multiply_panel(Panel<float>{rows,
                                  std::min(kSumBlock, inner - k),
                                  std::min<int64_t>(kTileColumns, padded(columns - j)),
                                  {a.data + k * a.column_stride, a.row_stride, a.column_stride},
                                  {b.row(k) + j, b.row_stride},
                                  c.data + j,
                                  c.row_stride,
                                  add || k > 0 ? c.data + j : nullptr,
                                  c.row_stride});
}

}  // namespace fk::FK_ISA
