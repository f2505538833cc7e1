// The one matrix product of the CPU kernels: a panel of the result, a few vectors wide, one tile at
// a time. A tile is the part of the result that fits in the registers.
//
// matrix.h applies it to float32 scratch where that lies. experts/multiply.h first packs operands
// that are large, gathered or in 16 bits.
#pragma once

#include "cpu/shuffles.h"

namespace fk::FK_ISA {

constexpr int kTileVectors = kRegisters / 8, kTileColumns = kTileVectors * kLanes;

// The sums of a tile take three quarters of the registers.
constexpr int tile_rows(int vectors) { return std::min(8, kRegisters * 3 / 4 / vectors); }
constexpr int kTileRows = tile_rows(kTileVectors);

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

// c [rows, columns] = a [rows, steps] @ b [steps, columns] + addend, for up to kTileColumns
// columns.
template <class T>
struct Panel {
  int64_t rows, steps, columns;
  LeftWords a;
  RightOf<T> b;
  float* c;
  int64_t c_stride;
  const float* addend;  // null, c itself, another matrix, or with a stride of 0 a bias
  int64_t addend_stride;
};

// For operands that are in the cache already. experts/prefetch.h has the other kind.
struct NoPrefetch {
  static constexpr int64_t kPeriod = 0;
  void before_tile(int64_t, int) const {}
};

// The rows from `top` on. It calls prefetch.burst() every kPeriod steps, until that returns false.
template <class Arithmetic, int kRows, int kVectors, class T, class Prefetch>
FK_INLINE void multiply_tile(const Panel<T>& panel, int64_t top, Prefetch& prefetch) {
  prefetch.before_tile(top, kRows);
  Vec sums[kRows][kVectors];
  FK_UNROLL for (int i = 0; i < kRows; ++i) {
    FK_UNROLL for (int v = 0; v < kVectors; ++v) sums[i][v] = Vec{};
  }
  const LeftWords a = panel.a;
  const float* left = a.words + top * a.stride;
  const T* right = panel.b.words;
  const int64_t right_advance = panel.b.advance;
  const auto take_step = [&]() __attribute__((always_inline)) {
    Vec terms[kVectors];
    FK_UNROLL for (int v = 0; v < kVectors; ++v) terms[v] = load(right + v * kLanes);
    FK_UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec factor = Arithmetic::broadcast(left + i * a.stride);
      FK_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Arithmetic::multiply_add(factor, terms[v], sums[i][v]);
      }
    }
    left += a.advance, right += right_advance;
  };
  int64_t steps = panel.steps;
  if constexpr (Prefetch::kPeriod > 0)
    for (; steps >= Prefetch::kPeriod && prefetch.burst(); steps -= Prefetch::kPeriod) {
      _Pragma("GCC unroll 1") for (int step = 0; step < Prefetch::kPeriod; ++step) take_step();
    }
  _Pragma("GCC unroll 2") for (; steps > 0; --steps) take_step();

  const int64_t c_stride = panel.c_stride, addend_stride = panel.addend_stride;
  // `last` is the number of columns in the last vector.
  const auto finish = [&](int64_t last) __attribute__((always_inline)) {
    if (const float* addend = panel.addend) {
      addend += top * addend_stride;
      FK_UNROLL for (int i = 0; i < kRows; ++i, addend += addend_stride) {
        FK_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[i][v] += load(addend + v * kLanes, v + 1 < kVectors ? kLanes : last);
        }
      }
    }
    float* c = panel.c + top * c_stride;
    FK_UNROLL for (int i = 0; i < kRows; ++i, c += c_stride) {
      FK_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(c + v * kLanes, sums[i][v], v + 1 < kVectors ? kLanes : last);
      }
    }
  };
  const int64_t last = panel.columns - (kVectors - 1) * kLanes;
  last >= kLanes ? finish(kLanes) : finish(last);
}

// A panel that is kVectors wide. It stays a function of its own, to have the registers to itself.
template <class Arithmetic, int kVectors, class T, class Prefetch>
__attribute__((noinline, flatten)) void multiply_tiles(const Panel<T>& panel, Prefetch& prefetch) {
  constexpr int kRows = tile_rows(kVectors);
  int64_t top = 0;
  for (; top + kRows <= panel.rows; top += kRows)
    multiply_tile<Arithmetic, kRows, kVectors>(panel, top, prefetch);
  if (top < panel.rows)
    with_constant<kRows - 1>(panel.rows - top, [&](auto rows) {
      multiply_tile<Arithmetic, decltype(rows)::value, kVectors>(panel, top, prefetch);
    });
}

// A right operand in 16 bits must fill the panel's whole width.
template <class Arithmetic = FloatWords, class T, class Prefetch = NoPrefetch>
FK_INLINE void multiply_panel(const Panel<T>& panel, Prefetch&& prefetch = {}) {
  if constexpr (std::is_same_v<T, float>)
    with_constant<kTileVectors>(ceil_div(panel.columns, kLanes), [&](auto vectors) {
      multiply_tiles<Arithmetic, decltype(vectors)::value>(panel, prefetch);
    });
  else
    multiply_tiles<Arithmetic, kTileVectors>(panel, prefetch);
}

}  // namespace fk::FK_ISA
