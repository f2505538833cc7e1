// Views of matrices in any float type, and the passes over them that are not products.
#pragma once

#include "cpu/experts/per_expert.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace fk::FK_ISA::experts {

struct Range {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

// Calls body(part) for each part of `whole`, in order. An empty range has one, empty, part.
template <class Body>
void for_each_part(Range whole, int64_t longest, Body&& body) {
  int64_t first = whole.first;
  do body(Range{first, std::min(longest, whole.end() - first)});
  while ((first += longest) < whole.end());
}

// The length, a multiple of `unit` as `longest` is, that cuts `count` into the fewest, even parts.
inline int64_t even_part(int64_t count, int64_t longest, int64_t unit) {
  return count > longest ? round_up(ceil_div(count, ceil_div(count, longest)), unit) : longest;
}

// Row-major. A default-constructed one stands for an absent tensor, and so do its parts.
struct Matrix {
  char* data = nullptr;
  DType dtype = DType::kNone;
  int64_t rows = 0, columns = 0;
  int64_t stride = 0;              // in elements
  const int64_t* index = nullptr;  // if given, row i is stored at row index[i]
  bool cached = false;             // a ScratchMatrix's, which products read in place

  explicit operator bool() const { return dtype != DType::kNone; }
  bool is_16_bits() const { return *this && dtype != DType::kFloat32; }
  int64_t element_bytes() const { return dtype == DType::kFloat32 ? 4 : 2; }

  template <class T = float>
  T* row(int64_t i) const {
    return reinterpret_cast<T*>(data) + (index ? index[i] : i) * stride;
  }

  // What to prefetch while reading row i. Past this view's end, it is what the next view holds.
  template <class T>
  const T* row_ahead(int64_t i) const {
    constexpr int64_t kDistance = 8;
    return row<T>(index ? std::min(i + kDistance, rows - 1) : i + kDistance);
  }

  Matrix rows_in(Range range) const {
    Matrix part = *this;
    part.rows = range.count;
    if (index)
      part.index += range.first;
    else if (data)
      part.data += range.first * stride * element_bytes();
    return part;
  }

  Matrix columns_in(Range range) const {
    Matrix part = *this;
    part.columns = range.count;
    if (data) part.data += range.first * element_bytes();
    return part;
  }

  Matrix part(Range rows, Range columns) const { return rows_in(rows).columns_in(columns); }
};

// The last two axes of a tensor: one expert's matrix, or the whole tensor if it has only two.
inline Matrix matrix_of(const Tensor& tensor, int64_t expert = 0) {
  if (tensor.rank < 2) return {};
  const int64_t rows = tensor.size[tensor.rank - 2], columns = tensor.size[tensor.rank - 1];
  const Matrix stacked{tensor.as<char>(), tensor.dtype, 0, columns, columns};
  return stacked.rows_in({expert * rows, rows});
}

// One expert's weight, or its bias as a single row.
template <int kRank>
Matrix matrix_of(const PerExpert<kRank>& all, int64_t expert) {
  return {all.address(expert), all.dtype, all.rows, all.columns, all.columns};
}

// One thread's float32 scratch, for matrices up to the given size.
class ScratchMatrix {
 public:
  ScratchMatrix(int64_t rows, int64_t columns) : memory_(rows * stride_for(columns)) {}

  Matrix shaped(int64_t rows, int64_t columns) const {
    char* const data = reinterpret_cast<char*>(memory_.data());
    return {data, DType::kFloat32, rows, columns, stride_for(columns), nullptr, true};
  }

  // An odd number of cache lines, so that a column spreads over all the cache's sets.
  static constexpr int64_t stride_for(int64_t columns) { return round_up(columns, 16) | 16; }

 private:
  Buffer<float> memory_;
};

void copy(const Matrix& from, const Matrix& to);

// Of two single rows.
float dot(const Matrix& a, const Matrix& b);

// Adds the rows of `from`, each times its factor if there are any, to the float32 row `sum`.
void add_rows(const Matrix& from, const float* factors, float* sum);

}  // namespace fk::FK_ISA::experts
