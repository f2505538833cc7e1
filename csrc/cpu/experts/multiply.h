// A matrix product on the calling thread.
#pragma once

#include <functional>

#include "cpu/experts/matrix.h"

namespace fk::FK_ISA::experts {

// The three products of a Linear layer.
enum class Product {
  kOutput,      // a @ b.T, with b the weight
  kInputGrad,   // a @ b, with b the weight
  kWeightGrad,  // a.T @ b
};

// Up to this many rows, a product does little but stream its weight or the weight's gradient.
constexpr int64_t kFewRows = 18;

// An epilogue's columns start at a multiple of this.
constexpr int64_t kEpilogueColumns = 64;

// Work on each small part of a finished result, while that is still in the nearest cache.
struct Epilogue {
  std::function<void(Range rows, Range columns)> run;
  Matrix reads = {};  // a matrix of the result's shape that `run` needs, to be fetched beforehand
};

// Where a product goes. Several may be added up in `sums`, the last of which is given an `out`.
struct Result {
  Matrix sums;       // float32; only scratch if there is an `out`
  bool add = false;  // whether `sums` already holds a term
  Matrix out = {};   // of any float type, and not gathered
  Matrix bias = {};  // a single row, which the first term adds

  Result rows_in(Range range) const { return {sums.rows_in(range), add, out.rows_in(range), bias}; }
  Result columns_in(Range range) const {
    return {sums.columns_in(range), add, out.columns_in(range), bias.columns_in(range)};
  }
  // For the term that sums over `part` of the range [0, whole).
  Result for_term(Range part, int64_t whole) const {
    return {sums, add || part.first > 0, part.end() == whole ? out : Matrix{}, bias};
  }
};

// The operands may be of any float type and, except for a weight, gathered. They may be rounded to
// `dtype`; sums are float32.
//
// The order of each sum follows from the number of rows of `a` and the summed length alone, so
// the bits stay the same however callers share out a result among threads.
void multiply(Product product, const Matrix& a, const Matrix& b, const Result& result, DType dtype,
              const Epilogue* epilogue = nullptr);

}  // namespace fk::FK_ISA::experts
