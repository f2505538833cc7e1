// The product of a few rows with a transposed weight, whose speed is that of the memory.
#pragma once

#include "cpu/product.h"

namespace fk::FK_ISA::experts {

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
