// Moving lanes between vectors.
#pragma once

#include <utility>

#include "cpu/simd.h"

#define FK_UNROLL _Pragma("GCC unroll 16")

namespace fk::FK_ISA {

// In runs of kSize lanes, swaps the odd runs of `top` with the even runs of `bottom`.
template <int kSize, int... kLane>
FK_INLINE void swap_runs(Vec& top, Vec& bottom, std::integer_sequence<int, kLane...>) {
  const Vec a = top, b = bottom;
  top = __builtin_shufflevector(a, b, (kLane & kSize ? kLanes + kLane - kSize : kLane)...);
  bottom = __builtin_shufflevector(a, b, (kLane & kSize ? kLanes + kLane : kLane + kSize)...);
}

template <int kSize = kLanes / 2>
FK_INLINE void transpose(Vec (&square)[kLanes]) {
  FK_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kSize))
      swap_runs<kSize>(square[i], square[i | kSize], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(square);
}

// Lane j becomes the sum of all lanes of vectors[j], which are overwritten. kCount is a power of 2.
template <int kCount, int kSize = 1>
FK_INLINE Vec reduce_sums(Vec (&vectors)[kCount]) {
  FK_UNROLL for (int j = 0; j < kCount; j += 2 * kSize) {
    Vec other = vectors[(j + kSize) % kCount];  // itself, once only one is left
    swap_runs<kSize>(vectors[j], other, std::make_integer_sequence<int, kLanes>{});
    vectors[j] += other;
  }
  if constexpr (2 * kSize < kLanes) return reduce_sums<kCount, 2 * kSize>(vectors);
  return vectors[0];
}

}  // namespace fk::FK_ISA
