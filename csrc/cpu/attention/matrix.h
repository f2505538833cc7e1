// Small float32 matrices in scratch memory: their products, and their way to and from tensors.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/slice.h"

namespace fk::FK_ISA::attention {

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

// Some rows of a slice, in rising order. No `indices` means the first `count`.
struct RowSet {
  int64_t count;
  const int32_t* indices = nullptr;

  int64_t operator[](int64_t i) const { return indices ? indices[i] : i; }
};

// c [rows, columns] = a [rows, inner] @ b [inner, columns], plus c itself if `add`.
// The rows of b and c are dense, and padded to whole vectors.
void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c, bool add);

// These rows, padded with zeros to whole vectors: in place where that can be, else in `scratch`.
Matrix read_rows(const Slice& from, RowSet rows, Scratch<float>& scratch);

// Starts to bring the first of these rows into the cache, for a use that would wait for each.
void prefetch_rows(const Slice& from, RowSet rows);

// Row i of `from`, times `scale`, goes to row rows[i] of `to`, whose columns are dense. The other
// rows become 0. With `add`, it is added instead and the other rows stay.
void write_rows(Matrix from, float scale, RowSet rows, const Slice& to, bool add = false);

// to [padded(from.columns), to.row_stride] = scale * the transpose of `from`, padded with zeros.
void read_transposed(const Slice& from, float scale, Matrix to);

// The reverse of read_transposed, into dense columns.
void write_transposed(Matrix from, float scale, const Slice& to);

}  // namespace fk::FK_ISA::attention
