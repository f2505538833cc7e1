// Copies the operands of a product into the words and the order that multiply_panel reads.
#pragma once

#include "cpu/experts/arithmetic.h"
#include "cpu/experts/matrix.h"

namespace fk::FK_ISA::experts {

// For a matrix whose rows are summed over: calls put(step, first column, words).
template <class Arithmetic, class Put>
void pack_across(const Matrix& from, Put put) {
  constexpr int kDepth = Arithmetic::kDepth;
  with_float_type(from.dtype, [&](auto type) {
    using T = decltype(type);
    const Matrix source = from;  // which the stores cannot alias
    for (int64_t i = 0; i < source.rows; i += kDepth) {
      const T* const row = source.row<T>(i);
      const T* const next = i + 1 < source.rows ? source.row<T>(i + 1) : nullptr;
      const T *const later = source.row_ahead<T>(i), *const later_next = source.row_ahead<T>(i + 1);
      for_each_vector(source.columns, [&](int64_t j, int64_t n) {
        __builtin_prefetch(later + j);
        if (kDepth > 1) __builtin_prefetch(later_next + j);
        put(i / kDepth, j, Arithmetic::across(row + j, next ? next + j : nullptr, n));
      });
    }
  });
}

// `a` is [rows, depth], or [depth, rows] if `transposed`.
template <class Arithmetic>
LeftWords pack_left(const Matrix& a, bool transposed, float* words) {
  constexpr int kDepth = Arithmetic::kDepth;
  if (kDepth == 1 && a.cached)
    return transposed ? LeftWords{a.row(0), 1, a.stride} : LeftWords{a.row(0), a.stride, 1};
  if (transposed) {
    const int64_t advance = ScratchMatrix::stride_for(a.columns);
    pack_across<Arithmetic>(
        a, [=](int64_t step, int64_t i, Vec packed) { store(words + step * advance + i, packed); });
    return {words, 1, advance};
  }
  const int64_t depth = a.columns, stride = ScratchMatrix::stride_for(ceil_div(depth, kDepth));
  with_float_type(a.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t i = 0; i < a.rows; ++i) {
      const T *const row = a.row<T>(i), *const later = a.row_ahead<T>(i);
      for (int64_t j = 0; j < depth; j += kDepth * kLanes) {
        __builtin_prefetch(later + j);
        store(words + i * stride + j / kDepth, Arithmetic::along(row + j, depth - j));
      }
    }
  });
  return {words, stride, 1};
}

// Each panel of a packed right operand has a spare step, or all would start in the same cache sets.
constexpr int64_t panel_steps(int64_t steps) { return steps + 1; }

// `b` is [depth, columns], or [columns, depth] if `transposed`. It becomes panels
// [steps, kTileColumns], one after another, in which the last vector is padded with zeros.
template <class Arithmetic>
__attribute__((noinline, flatten)) void pack_right(const Matrix b, bool transposed, float* words) {
  constexpr int kDepth = Arithmetic::kDepth;
  const int64_t depth = transposed ? b.columns : b.rows, steps = ceil_div(depth, kDepth);
  const auto put = [=](int64_t step, uint64_t j, Vec packed) {
    store(words + (j / kTileColumns * panel_steps(steps) + step) * kTileColumns + j % kTileColumns,
          packed);
  };
  if (!transposed) return pack_across<Arithmetic>(b, put);

  with_float_type(b.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t stride = b.stride;
    for (int64_t j = 0; j < b.rows; j += kLanes) {
      const T* const first_row = b.row<T>(j);
      const int64_t rows = b.rows - j;
      const auto turn = [&](int64_t step, int64_t count) __attribute__((always_inline)) {
        Vec square[kLanes];
        FK_UNROLL for (int i = 0; i < kLanes; ++i) {
          const T* const from = first_row + i * stride + step * kDepth;
          square[i] = i < rows ? Arithmetic::along(from, count) : Vec{};
          __builtin_prefetch(from + kLanes * stride, 0, 2);
        }
        transpose(square);
        FK_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i * kDepth < count) put(step + i, j, square[i]);
        }
      };
      int64_t step = 0;
      for (; (step + kLanes) * kDepth <= depth; step += kLanes) turn(step, kLanes * kDepth);
      if (step < steps) turn(step, depth - step * kDepth);
    }
  });
}

}  // namespace fk::FK_ISA::experts
