// What a product fetches into the cache while it multiplies.
#pragma once

#include "cpu/experts/matrix.h"
#include "cpu/product.h"

namespace fk::FK_ISA::experts {

// Asking for a few cache lines at a time keeps the memory busy without stalling the arithmetic.
class Prefetch {
 public:
  static constexpr int64_t kPeriod = 8;  // steps of a tile between two bursts

  // Spreads the next part of a weight, which may be absent, over this many steps.
  Prefetch(const Matrix& next, int64_t steps) {
    if (next.rows == 0) return;
    row_ = next.data;
    rows_left_ = next.rows;
    row_bytes_ = next.columns * next.element_bytes() + kLine - 1;  // a row may start mid-line
    stride_ = next.stride * next.element_bytes();
    const int64_t bursts_in_row = std::max<int64_t>(steps / (kPeriod * next.rows), 1);
    burst_ = round_up(ceil_div(row_bytes_, bursts_in_row), kLine);
  }

  // Asks for one burst of the weight, if any is left.
  FK_INLINE bool burst() {
    asm("" : "+m"(*this));  // keeps the fields out of the registers, which the tile needs
    if (rows_left_ == 0) return false;
    const int64_t end = std::min(offset_ + burst_, row_bytes_);
    for (int64_t byte = offset_; byte < end; byte += kLine) __builtin_prefetch(row_ + byte);
    offset_ = end;
    if (end == row_bytes_) offset_ = 0, row_ += stride_, --rows_left_;
    return true;
  }

  // Adds a matrix with the result's shape, if present. Each tile starts by asking for its own part.
  void follow(const Matrix& matrix) {
    if (!matrix) return;
    const int64_t size = matrix.element_bytes();
    followed_[count_++] = {matrix.data, matrix.stride * size, size};
  }

  // Says where in the result the next panel starts.
  void move_to(int64_t row, int64_t column) { panel_row_ = row, panel_column_ = column; }

  FK_INLINE void before_tile(int64_t top, int rows) const {
    for (int i = 0; i < count_; ++i) {
      const auto [data, stride, size] = followed_[i];
      const char* row = data + (panel_row_ + top) * stride + panel_column_ * size;
      FK_UNROLL for (int r = 0; r < rows; ++r, row += stride) {
        FK_UNROLL for (int byte = 0; byte < 4 * kTileColumns; byte += kLine) {
          if (byte == 0 || byte < size * kTileColumns) __builtin_prefetch(row + byte, 1);
        }
      }
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  const char* row_ = nullptr;
  int64_t rows_left_ = 0;
  int64_t offset_ = 0, row_bytes_ = 0, stride_ = 0, burst_ = 0;  // in bytes

  struct {
    const char* data;
    int64_t stride, size;  // in bytes
  } followed_[3];          // as many as a Result has
  int count_ = 0;
  int64_t panel_row_ = 0, panel_column_ = 0;
};

}  // namespace fk::FK_ISA::experts
