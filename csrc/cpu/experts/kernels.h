// The expert kernels. fusemoe_kernels/ops/experts/operators.py says what each computes, and has the
// glossary of the index arrays.
//
// The work is cut up in these ways, from the largest to the smallest:
//   chunk    some of a long call's tokens, with a plan of their own            token_chunks.h
//   segment  blocks of one expert whose weight gradient is summed in one place  layout.h
//   block    rows of one expert that go through a product together              layout.h
//   piece    some columns of a block or segment: one thread's task              layout.h
//   slab     some hidden units of a block, small enough for the L2 cache        ffn.h
//   pass     the part of a product whose operands are packed at one time        multiply.cpp
//   strip    a few whole rows of a pass's result                                multiply.cpp
//   panel    a few vectors' width of a strip                                    cpu/product.h
//   tile     the part of a panel that fits in the registers                     cpu/product.h
#pragma once

#include <string>

#include "cpu/experts/per_expert.h"
#include "cpu/isa.h"

namespace fk {

// An argument that the outputs' shapes and types already express.
struct Implied {};

// T tokens, k choices for each, E experts, R rows, width D. U is `hidden`, or twice that for a
// gated activation. A bias may be absent, and a gradient that nobody wants is empty.

using GroupedProduct = void(In rows,         // [R, in]
                            Weights weight,  // [E, out, in]
                            Biases bias,     // [E, out]
                            In counts,       // [E]
                            In offsets,      // [E + 1]
                            In choices,      // [R], unread
                            Implied dtype,
                            Out out);  // [R, out]

using GroupedProductBackward = void(In grad,         // [R, out]
                                    In rows,         // [R, in]
                                    Weights weight,  // [E, out, in]
                                    Biases bias,     // [E, out], unread
                                    In counts,       // [E]
                                    In offsets,      // [E + 1]
                                    In choices,      // [R], unread
                                    Implied wanted,
                                    Out rows_grad,    // [R, in]
                                    Out weight_grad,  // [E, out, in]
                                    Out bias_grad);   // [E, out]

// total += grad.T @ rows, for one expert's n rows. It serves ops/experts/deferred.py.
using AddWeightGradient = void(In grad,    // [n, out]
                               In rows,    // [n, in]
                               In total);  // [out, in]

using FfnForward = void(In x,        // [T, D]
                        In weights,  // [T, k], float32
                        Weights w1,  // [E, U, D]
                        Biases b1,   // [E, U]
                        Weights w2,  // [E, out, hidden]
                        Biases b2,   // [E, out]
                        In slots,    // [T, k]
                        In counts,   // [E]
                        In offsets,  // [E + 1]
                        In choices,  // [R]
                        In seed,     // one int64, or None without dropout
                        double dropout_p, const std::string& activation, Implied dtype,
                        Implied keep,
                        Out out,              // [T, out]
                        Out preactivations);  // [R, U], or [0, U] if they are not kept

// The arguments from x to seed are those of the forward pass. Each gradient has its tensor's shape.
using FfnBackward = void(In grad,  // [T, out]
                         In x, In weights, Weights w1, Biases b1, Weights w2, Biases b2, In slots,
                         In counts, In offsets, In choices, In seed,
                         In preactivations,  // [R, U], or None to compute them again
                         double dropout_p, const std::string& activation, Implied wanted,
                         Out x_grad, Out weights_grad, Out w1_grad, Out b1_grad, Out w2_grad,
                         Out b2_grad);

}  // namespace fk

FK_CPU_KERNEL(GroupedProduct grouped_product)
FK_CPU_KERNEL(GroupedProductBackward grouped_product_backward)
FK_CPU_KERNEL(AddWeightGradient add_weight_gradient)
FK_CPU_KERNEL(FfnForward ffn_forward)
FK_CPU_KERNEL(FfnBackward ffn_backward)
