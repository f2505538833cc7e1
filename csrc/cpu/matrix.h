// Small float32 matrices in scratch memory, and their products.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace fk::FK_ISA {

// Long sums are formed in blocks of this many terms, which keeps their rounding error small.
constexpr int64_t kSumBlock = 128;

constexpr int64_t padded(int64_t count) { return round_up(count, kLanes); }

// Scratch memory that grows to what is asked of it, and loses its contents when it does.
template <class T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = std::max(count, 2 * capacity_);
      memory_ = Buffer<T>(capacity_);
    }
    return data();
  }
  T* data() const { return memory_.data(); }
  T& operator[](int64_t i) const { return memory_[i]; }

 private:
  int64_t capacity_ = 0;
  Buffer<T> memory_{0};
};

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  float* row(int64_t i) const { return data + i * row_stride; }
  Matrix from_row(int64_t i) const { return {row(i), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// c [rows, columns] = a [rows, inner] @ b [inner, columns], plus c itself if `add`.
// The rows of b and c are dense, and padded to whole vectors.
void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c, bool add);

}  // namespace fk::FK_ISA
