// Two axes of a tensor, of any float type and strides.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace fk::FK_ISA {

struct Slice {
  void* data;
  DType dtype;
  int64_t rows, columns, row_stride, column_stride;

  // Rows lie along `row_axis` and columns along the last axis, from `offset` elements in.
  static Slice of(In tensor, int64_t offset, int row_axis) {
    const int last = tensor.rank - 1;
    return {tensor.as<char>() + (tensor.data ? offset * tensor.element_bytes() : 0),
            tensor.dtype,
            tensor.size[row_axis],
            tensor.size[last],
            tensor.stride[row_axis],
            tensor.stride[last]};
  }

  // Of a tensor [groups, rows, columns], or the whole of one [rows, columns].
  static Slice of_group(In tensor, int64_t group) {
    return of(tensor, group * tensor.stride[0], tensor.rank - 2);
  }

  static Slice dense(float* data, int64_t rows, int64_t columns) {
    return {data, DType::kFloat32, rows, columns, columns, 1};
  }

  int64_t element_bytes() const { return dtype == DType::kFloat32 ? 4 : 2; }

  // Up to `most` rows, or columns, from `first` on.
  Slice some_rows(int64_t first, int64_t most) const {
    Slice part = *this;
    part.rows = std::min(most, rows - first);
    if (rows && columns)
      part.data = static_cast<char*>(data) + first * row_stride * element_bytes();
    return part;
  }
  Slice some_columns(int64_t first, int64_t most) const {
    return transposed().some_rows(first, most).transposed();
  }

  Slice transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
};

}  // namespace fk::FK_ISA
