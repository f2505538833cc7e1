// The gate kernels' signatures. fusemoe_kernels/ops/gate/operators.py gives the shapes.
// A gradient that is not wanted has no elements.
#pragma once

#include <stdexcept>

#include "cpu/isa.h"

namespace fk {

// In the order of GATES and LOSSES, in fusemoe_kernels/ops/gate/gating.py.
enum Gate : int { kLaplace, kLaplaceL1, kGaussian, kSoftmax };
enum Loss : int { kCv2, kSwitch, kUsage, kCv, kEntropy };

// Follows a switch over every kind. One that leaves a kind out does not compile.
#pragma GCC diagnostic error "-Wswitch"
[[noreturn]] inline void unknown_kind() { throw std::invalid_argument("unknown gate or loss"); }

}  // namespace fk

FK_CPU_KERNEL(void gate_forward(In x, In centroids, In noise, In token_mask, int64_t k, int gate,
                                double temperature, bool over_all, Out weights, Out indices,
                                Out logits))
FK_CPU_KERNEL(void gate_backward(In x, In centroids, In weights, In indices, In logits, In noise,
                                 In weights_grad, In logits_grad, int gate, double temperature,
                                 bool over_all, bool wants_x, bool wants_centroids, bool transposed,
                                 Out x_grad, Out centroids_grad))
FK_CPU_KERNEL(void select_forward(In scores, In noise, In token_mask, int64_t k, bool over_all,
                                  Out weights, Out indices, Out logits))
FK_CPU_KERNEL(void select_backward(In weights, In indices, In logits, In noise, In weights_grad,
                                   In logits_grad, bool over_all, Out grad))
FK_CPU_KERNEL(void balance_forward(In weights, In indices, In logits, In noise, In noise_scale,
                                   int loss, int64_t groups, double coef, Out total, Out slopes))
FK_CPU_KERNEL(void balance_backward(In grad, In slopes, In indices, In logits, In noise,
                                    In noise_scale, int loss, Out weights_grad, Out logits_grad,
                                    Out noise_grad, Out scale_grad))
