// A matrix product on the calling thread.
#pragma once

#include "cpu/experts/matrix.h"

namespace fk::FK_ISA {

// The three products of a Linear layer.
enum class Product {
  kOutput,      // a @ b.T, with b the weight
  kInputGrad,   // a @ b, with b the weight
  kWeightGrad,  // a.T @ b
};

// Up to this many rows, a product does little but stream its weight or the weight's gradient.
constexpr int64_t kFewRows = 18;

// Writes the product to the float32 `c`, or adds it with `add`. The operands may be of any float
// type and, except for a weight, gathered. They may be rounded to `dtype`; sums are float32.
//
// The order of each sum follows from the number of rows of `a` and the summed length alone, so
// the bits stay the same however callers share out a result among threads.
void multiply(Product product, const Matrix& a, const Matrix& b, const Matrix& c, DType dtype,
              bool add = false);

}  // namespace fk::FK_ISA
