// The gate kernels' signatures. fusemoe_kernels/ops/gate/__init__.py has the glossary.
// The axis G of routers is optional. A gradient that is not wanted has no elements.
#pragma once

#include <stdexcept>
#include <string>

#include "cpu/isa.h"

namespace fk {

// In the order of LOSSES, in fusemoe_kernels/ops/gate/gating.py.
enum Loss : int { kCv2, kSwitch, kUsage, kCv, kEntropy };

// Follows a switch over every loss or term. One that leaves a case out does not compile.
#pragma GCC diagnostic error "-Wswitch"
[[noreturn]] inline void unknown_kind() { throw std::invalid_argument("unknown loss or term"); }

using GateForward = void(In x,               // [G, T, D], strided
                         In centroids,       // [G, E, D], strided
                         In noise,           // [G, T, E] or None
                         In token_mask,      // [G * T], bool, or None
                         In selection_bias,  // [E] or [rows, E] for equal runs of tokens, or None
                         const std::string& kind, double temperature, int64_t k, bool sigmoid,
                         bool renormalize, double scale, int64_t expert_groups, int64_t top_groups,
                         Out weights,  // [G, T, k]
                         Out indices,  // [G, T, k]
                         Out logits);  // [G, T, E]

using GateBackward = void(In x,             // [G, T, D], strided
                          In centroids,     // [G, E, D], strided
                          In weights,       // [G, T, k]
                          In indices,       // [G, T, k]
                          In logits,        // [G, T, E]
                          In noise,         // [G, T, E] or None
                          In weights_grad,  // [G, T, k] or None
                          In logits_grad,   // [G, T, E] or None
                          const std::string& kind, double temperature, bool sigmoid,
                          bool renormalize, double scale, bool masked, bool wants_x,
                          bool wants_centroids, bool transposed,
                          Out x_grad,           // [G, T, D]
                          Out centroids_grad);  // [G, E, D], stored as [G, D, E] if transposed

using SelectForward = void(In given,           // [T, E], the caller's logits
                           In noise,           // [T, E] or None
                           In token_mask,      // [T], bool, or None
                           In selection_bias,  // as above
                           int64_t k, bool sigmoid, bool renormalize, double scale,
                           int64_t expert_groups, int64_t top_groups,
                           Out weights,  // [T, k]
                           Out indices,  // [T, k]
                           Out logits);  // [T, E], in float32 and 0 where masked

using SelectBackward = void(In weights,       // [G, T, k]
                            In indices,       // [G, T, k]
                            In logits,        // [G, T, E]
                            In noise,         // [G, T, E] or None
                            In weights_grad,  // [G, T, k] or None
                            In logits_grad,   // [G, T, E] or None
                            bool sigmoid, bool renormalize, double scale,
                            Out grad);  // [G, T, E]

using BalanceForward = void(In weights,      // [G * T, k]
                            In indices,      // [G * T, k]
                            In logits,       // [G * T, E]
                            In noise,        // [G * T, E] or None
                            In noise_scale,  // [G * T, E], or None with the noise
                            int loss, int64_t groups, double coef,
                            Out total,    // []
                            Out slopes);  // [G, 2, E], of the loss in each expert's mass and load

using BalanceBackward = void(In grad,         // []
                             In slopes,       // [G, 2, E]
                             In indices,      // [G * T, k]
                             In logits,       // [G * T, E]
                             In noise,        // [G * T, E] or None
                             In noise_scale,  // [G * T, E], or None with the noise
                             int loss,
                             Out weights_grad,  // [G * T, k], for cv2
                             Out logits_grad,   // [G * T, E], unless it is cv2 without noise
                             Out noise_grad,    // [G * T, E], with noise
                             Out scale_grad);   // [G * T, E], with noise

}  // namespace fk

FK_CPU_KERNEL(GateForward gate_forward)
FK_CPU_KERNEL(GateBackward gate_backward)
FK_CPU_KERNEL(SelectForward select_forward)
FK_CPU_KERNEL(SelectBackward select_backward)
FK_CPU_KERNEL(BalanceForward balance_forward)
FK_CPU_KERNEL(BalanceBackward balance_backward)
