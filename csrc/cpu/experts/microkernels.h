// The innermost loops of a product. Each keeps a small tile of the result in registers.
#pragma once

#include "cpu/experts/arithmetic.h"
#include "cpu/outer_products.h"

namespace fk::FK_ISA::experts {

constexpr int kTileRows = 6;

// outer_products, for a result that may be far from the processor.
template <class Arithmetic, int kRows, int kVectors>
__attribute__((noinline)) void fill_tile(const LeftWords& a, const RightWords& b, int64_t steps,
                                         float* c, int64_t c_stride, int64_t columns, bool add) {
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    FK_UNROLL for (int v = 0; v < kVectors; ++v)
        __builtin_prefetch(c + i * c_stride + v * kLanes, 1);
  }
  outer_products<Arithmetic, kRows, kVectors>(a, b, steps, c, c_stride, columns, add);
}

// c[i, j] (+)= the dot product of a's row i and b's row j, for `columns` <= kTileVectors rows of b.
// It streams b straight from memory, and asks for the rows that come next.
template <class T, int kRows>
__attribute__((noinline)) void dot_products(const LeftWords& a, const T* b, int64_t b_stride,
                                            int64_t depth, float* c, int64_t c_stride,
                                            int64_t columns, bool add) {
  Vec sums[kRows][kTileVectors];
  const T* right[kTileVectors];
  FK_UNROLL for (int j = 0; j < kTileVectors; ++j) {
    right[j] = b + std::min<int64_t>(j, columns - 1) * b_stride;
    FK_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = Vec{};
  }
  const auto accumulate = [&](int64_t start, int64_t n) __attribute__((always_inline)) {
    Vec terms[kTileVectors];
    FK_UNROLL for (int j = 0; j < kTileVectors; ++j) {
      terms[j] = load(right[j] + start, n);
      __builtin_prefetch(right[j] + start + kTileVectors * b_stride, 0, 2);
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
  const int64_t n = std::min<int64_t>(columns, kTileVectors);
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    const Vec dots = reduce_sums(sums[i]);
    store(c + i * c_stride, add ? dots + load(c + i * c_stride, n) : dots, n);
  }
}

}  // namespace fk::FK_ISA::experts
