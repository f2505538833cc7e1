// The innermost loops of a product. Each keeps a small tile of the result in registers.
#pragma once

#include "cpu/experts/arithmetic.h"
#include "cpu/experts/matrix.h"
#include "cpu/outer_products.h"

namespace fk::FK_ISA::experts {

constexpr int kTileRows = 6;

// Fetches the next part of a weight into the cache while this part is multiplied. Asking for a few
// cache lines at a time keeps the memory busy without stalling the arithmetic.
class Lookahead {
 public:
  static constexpr int64_t kPeriod = 8;  // steps of the micro-kernel between two bursts

  // Spreads `part`, which may be absent, over this many steps.
  Lookahead(const Matrix& part, int64_t steps) {
    if (part.rows == 0) return;
    row_ = part.data;
    rows_left_ = part.rows;
    row_bytes_ = part.columns * part.element_bytes() + kLine - 1;  // a row may start mid-line
    stride_ = part.stride * part.element_bytes();
    const int64_t bursts_in_row = std::max<int64_t>(steps / (kPeriod * part.rows), 1);
    burst_ = round_up(ceil_div(row_bytes_, bursts_in_row), kLine);
  }

  // Asks for one burst, if any is left.
  FK_INLINE bool operator()() {
    asm("" : "+m"(*this));  // keeps the fields out of the registers, which the tile needs
    if (rows_left_ == 0) return false;
    const int64_t end = std::min(offset_ + burst_, row_bytes_);
    for (int64_t byte = offset_; byte < end; byte += kLine) __builtin_prefetch(row_ + byte);
    offset_ = end;
    if (end == row_bytes_) offset_ = 0, row_ += stride_, --rows_left_;
    return true;
  }

 private:
  static constexpr int64_t kLine = 64;
  const char* row_ = nullptr;
  int64_t rows_left_ = 0;
  int64_t offset_ = 0, row_bytes_ = 0, stride_ = 0, burst_ = 0;  // in bytes
};

// outer_products, for a result that may be far from the processor.
template <class Arithmetic, int kRows, int kVectors, class T>
__attribute__((noinline)) void fill_tile(const LeftWords& a, const RightOf<T>& b, int64_t steps,
                                         float* c, int64_t c_stride, int64_t columns, bool add,
                                         Lookahead& lookahead) {
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    FK_UNROLL for (int v = 0; v < kVectors; ++v)
        __builtin_prefetch(c + i * c_stride + v * kLanes, 1);
  }
  outer_products<Arithmetic, kRows, kVectors>(a, b, steps, c, c_stride, columns, add, lookahead);
}

// c[i, j * gap] (+)= the dot product of a's row i and b's row j * gap, for j below `count`, which
// is at most kTileVectors. It streams b straight from memory: with a wide gap, successive calls
// read on along a few long streams, which the processor prefetches best.
template <class T, int kRows>
__attribute__((noinline)) void dot_products(const LeftWords& a, const T* b, int64_t b_stride,
                                            int64_t depth, float* c, int64_t c_stride, int64_t gap,
                                            int64_t count, bool add) {
  constexpr int64_t kAheadBytes = 1536;
  Vec sums[kRows][kTileVectors];
  const T* right[kTileVectors];
  FK_UNROLL for (int j = 0; j < kTileVectors; ++j) {
    right[j] = b + std::min<int64_t>(j, count - 1) * gap * b_stride;
    FK_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = Vec{};
  }
  const auto accumulate = [&](int64_t start, int64_t n) __attribute__((always_inline)) {
    Vec terms[kTileVectors];
    FK_UNROLL for (int j = 0; j < kTileVectors; ++j) {
      terms[j] = load(right[j] + start, n);
      __builtin_prefetch(right[j] + start + kAheadBytes / sizeof(T));
    }
    FK_UNROLL for (int i = 0; i < kRows; ++i) {
      Vec factor = load(a.words + i * a.stride + start, n);
#ifdef __AVX2__
      asm("" : "+v"(factor));  // or the compiler loads it again for each product
#endif
      FK_UNROLL for (int j = 0; j < kTileVectors; ++j) sums[i][j] += factor * terms[j];
    }
  };
  for_each_vector(depth, accumulate);
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    const Vec dots = reduce_sums(sums[i]);
    FK_UNROLL for (int j = 0; j < kTileVectors; ++j) {
      float* const place = c + i * c_stride + j * gap;
      if (j < count) *place = add ? dots[j] + *place : dots[j];
    }
  }
}

}  // namespace fk::FK_ISA::experts
