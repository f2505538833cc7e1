// Moving blocks of a matrix of any float type and layout to and from float32 scratch.
#pragma once

#include "cpu/simd.h"

namespace fk::FK_ISA {

struct Matrix {
  char* data;
  DType dtype;
  int64_t bytes, rows, columns, row_stride, column_stride;

  // The last two axes of a tensor [rows, columns] or [groups, rows, columns].
  static Matrix of(In tensor, int64_t group = 0) {
    const int64_t bytes = tensor.element_bytes(), last = tensor.rank - 1;
    char* const data = tensor.as<char>() + (tensor.numel() ? group * tensor.stride[0] * bytes : 0);
    return {data,
            tensor.dtype,
            bytes,
            tensor.size[last - 1],
            tensor.size[last],
            tensor.stride[last - 1],
            tensor.stride[last]};
  }

  static Matrix of(float* data, int64_t rows, int64_t columns) {
    return {reinterpret_cast<char*>(data), DType::kFloat32, 4, rows, columns, columns, 1};
  }

  // Up to `most` rows, or columns, from `first` on.
  Matrix some_rows(int64_t first, int64_t most) const {
    Matrix part = *this;
    part.rows = std::min(most, rows - first);
    if (rows && columns) part.data += first * row_stride * bytes;
    return part;
  }
  Matrix some_columns(int64_t first, int64_t most) const {
    return transposed().some_rows(first, most).transposed();
  }

  Matrix transposed() const {
    return {data, dtype, bytes, columns, rows, column_stride, row_stride};
  }
};

// Copies the matrix into rows `stride` apart, each padded with zeros to whole vectors.
void read_block(const Matrix& from, float* to, int64_t stride);
// The reverse. It reads whole vectors.
void write_block(const float* from, int64_t stride, const Matrix& to);

// Up to kLanes tokens of a contiguous tensor [..., n], as n vectors with a lane for each token.
inline Matrix token_lanes(In tensor, int64_t first, int64_t count) {
  const int64_t n = tensor.size[tensor.rank - 1], bytes = tensor.element_bytes();
  return {tensor.as<char>() + first * n * bytes, tensor.dtype, bytes, n, count, 1, n};
}
inline void read_lanes(In tensor, int64_t first, int64_t count, Vec* to) {
  read_block(token_lanes(tensor, first, count), reinterpret_cast<float*>(to), kLanes);
}
inline void write_lanes(const Vec* from, Out tensor, int64_t first, int64_t count) {
  write_block(reinterpret_cast<const float*>(from), kLanes, token_lanes(tensor, first, count));
}

}  // namespace fk::FK_ISA
