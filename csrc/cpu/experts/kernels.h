// The expert kernels. fusemoe_kernels/ops/experts/operators.py says what each computes.
#pragma once

#include <string>

#include "cpu/experts/per_expert.h"
#include "cpu/isa.h"

namespace fk {

// An argument that the outputs' shapes and types already express.
struct Implied {};

using GroupedProduct = void(In rows, Weights weight, Biases bias, In counts, In offsets, In choices,
                            Implied dtype, Out out);
using GroupedProductBackward = void(In grad, In rows, Weights weight, Biases bias, In counts,
                                    In offsets, In choices, Implied wanted, Out rows_grad,
                                    Out weight_grad, Out bias_grad);
// total += grad.T @ rows, for one expert's rows. It serves ops/experts/deferred.py.
using AddWeightGradient = void(In grad, In rows, In total);
using FfnForward = void(In x, In weights, Weights w1, Biases b1, Weights w2, Biases b2, In slots,
                        In counts, In offsets, In choices, In seed, double dropout_p,
                        const std::string& activation, Implied dtype, Implied keep, Out out,
                        Out preactivations);
using FfnBackward = void(In grad, In x, In weights, Weights w1, Biases b1, Weights w2, Biases b2,
                         In slots, In counts, In offsets, In choices, In seed, In preactivations,
                         double dropout_p, const std::string& activation, Implied wanted,
                         Out x_grad, Out weights_grad, Out w1_grad, Out b1_grad, Out w2_grad,
                         Out b2_grad);

}  // namespace fk

FK_CPU_KERNEL(GroupedProduct grouped_product)
FK_CPU_KERNEL(GroupedProductBackward grouped_product_backward)
FK_CPU_KERNEL(AddWeightGradient add_weight_gradient)
FK_CPU_KERNEL(FfnForward ffn_forward)
FK_CPU_KERNEL(FfnBackward ffn_backward)
