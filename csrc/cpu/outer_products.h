// The innermost loop of a matrix product, which keeps a small tile of the result in registers.
#pragma once

#include "cpu/shuffles.h"

namespace fk::FK_ISA {

constexpr int kTileVectors = kRegisters / 8, kTileColumns = kTileVectors * kLanes;

// Calls body with `count`, from 1 to kHighest, as a compile-time constant.
template <int kHighest, class Body>
FK_INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (kHighest > 1)
    if (count < kHighest) return with_constant<kHighest - 1>(count, body);
  body(std::integral_constant<int, kHighest>{});
}

// The arithmetic in which each 32-bit word is one float32.
struct FloatWords {
  static FK_INLINE Vec broadcast(const float* word) { return splat(*word); }
  static FK_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return a * b + sum; }
};

// Word (i, step) is at words[i * stride + step * advance].
struct LeftWords {
  const float* words;
  int64_t stride, advance;
};

// Word (step, j) is at words[step * advance + j], and whole vectors may be read.
template <class T>
struct RightOf {
  const T* words;
  int64_t advance;
};
using RightWords = RightOf<float>;

// Nothing to do during a product.
struct Idle {
  static constexpr int64_t kPeriod = 0;
};

// c[i, j] (+)= the sum over steps of a(i, step) * b(step, j), for the first `columns` columns.
// It calls meanwhile() every Meanwhile::kPeriod steps, until that returns false.
template <class Arithmetic, int kRows, int kVectors, class T = float, class Meanwhile = Idle>
FK_INLINE void outer_products(const LeftWords a, const RightOf<T> b, int64_t steps, float* c,
                              int64_t c_stride, int64_t columns, bool add,
                              Meanwhile&& meanwhile = {}) {
  Vec sums[kRows][kVectors];
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    FK_UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = Vec{};
  }
  const float* left = a.words;
  const T* right = b.words;
  const auto take_step = [&]() __attribute__((always_inline)) {
    Vec terms[kVectors];
    FK_UNROLL for (int v = 0; v < kVectors; ++v) terms[v] = load(right + v * kLanes);
    FK_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec factor = Arithmetic::broadcast(left + i * a.stride);
      FK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Arithmetic::multiply_add(factor, terms[v], sums[i][v]);
      }
    }
    left += a.advance, right += b.advance;
  };
  if constexpr (constexpr int64_t kPeriod = std::decay_t<Meanwhile>::kPeriod; kPeriod > 0)
    for (; steps >= kPeriod && meanwhile(); steps -= kPeriod) {
      _Pragma("GCC unroll 1") for (int64_t step = 0; step < kPeriod; ++step) take_step();
    }
  for (int64_t step = 0; step < steps; ++step) take_step();
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    FK_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* const place = c + i * c_stride + v * kLanes;
      const int64_t n = v + 1 < kVectors ? kLanes : columns - v * kLanes;
      store(place, add ? sums[i][v] + load(place, n) : sums[i][v], n);
    }
  }
}

}  // namespace fk::FK_ISA
