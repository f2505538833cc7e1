// A Linear layer's products over every expert's rows, on all threads.
#pragma once

#include "cpu/experts/layout.h"
#include "cpu/experts/multiply.h"

namespace fk::FK_ISA::experts {

// Each used row of `out` becomes that row of `a` times its expert's weight, plus the bias if any.
void multiply_rows(const Layout& layout, Product product, const Matrix& a, Weights weight,
                   Biases bias, const Matrix& out, DType dtype);

// Over each expert's rows, weight_grad = grad.T @ input, and bias_grad = bias_factors @ grad, where
// no factors means ones. An empty gradient is skipped.
void sum_gradients(const Layout& layout, const Matrix& grad, const Matrix& input,
                   const float* bias_factors, Out weight_grad, Out bias_grad, DType dtype);

}  // namespace fk::FK_ISA::experts
