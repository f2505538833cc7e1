#include "cpu/blocks.h"

#include "cpu/shuffles.h"

namespace fk::FK_ISA {
namespace {

// Calls body(row, height, column, width) for each square of up to kLanes rows and columns.
template <class Body>
FK_INLINE void for_each_square(int64_t rows, int64_t columns, Body&& body) {
  for (int64_t column = 0; column < columns; column += kLanes)
    for (int64_t row = 0; row < rows; row += kLanes)
      body(row, std::min<int64_t>(kLanes, rows - row), column,
           std::min<int64_t>(kLanes, columns - column));
}

template <class T>
void read_typed(const Slice from, float* to, int64_t stride, float scale) {
  const T* const data = reinterpret_cast<const T*>(from.data);
  if (from.column_stride == 1) {
    for (int64_t row = 0; row < from.rows; ++row)
      for_each_vector(from.columns, [&](int64_t i, int64_t n) {
        store(to + row * stride + i, load(data + row * from.row_stride + i, n) * scale);
      });
  } else if (from.row_stride == 1) {
    for_each_square(from.rows, from.columns, [&](auto row, auto height, auto column, auto width) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] =
            i < width ? load(data + (column + i) * from.column_stride + row, height) : Vec{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (i < height) store(to + (row + i) * stride + column, square[i] * scale);
    });
  } else {
    for (int64_t row = 0; row < from.rows; ++row)
      for (int64_t i = 0; i < round_up(from.columns, kLanes); ++i)
        to[row * stride + i] =
            i < from.columns
                ? to_float(data[row * from.row_stride + i * from.column_stride]) * scale
                : 0;
  }
}

// Outputs are dense, so one of their strides is 1 unless they hold a single element.
template <class T>
void write_typed(const float* from, int64_t stride, const Slice to, float scale) {
  T* const data = reinterpret_cast<T*>(to.data);
  if (to.column_stride == 1 || to.columns == 1) {
    for (int64_t row = 0; row < to.rows; ++row)
      for_each_vector(to.columns, [&](int64_t i, int64_t n) {
        store(data + row * to.row_stride + i, load(from + row * stride + i) * scale, n);
      });
  } else {
    for_each_square(to.rows, to.columns, [&](auto row, auto height, auto column, auto width) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = i < height ? load(from + (row + i) * stride + column) * scale : Vec{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (i < width) store(data + (column + i) * to.column_stride + row, square[i], height);
    });
  }
}

}  // namespace

void read_block(const Slice& from, float* to, int64_t stride, float scale) {
  with_float_type(from.dtype,
                  [&](auto type) { read_typed<decltype(type)>(from, to, stride, scale); });
}

void write_block(const float* from, int64_t stride, const Slice& to, float scale) {
  with_float_type(to.dtype,
                  [&](auto type) { write_typed<decltype(type)>(from, stride, to, scale); });
}

}  // namespace fk::FK_ISA
