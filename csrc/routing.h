// The routing kernels' signatures, and the logic that their CPU and CUDA versions share.
// fusemoe_kernels/ops/routing/__init__.py has the glossary. Indices are int64, weights float32.
#pragma once

#include "tensor.h"

namespace fk {

using PlanRoutes = void(In indices,   // [T, k]
                        In order,     // [T], the tokens as they queue; or None
                        In fallback,  // [T, rounds] or None
                        int64_t experts, int64_t capacity, int64_t rows, bool padded,
                        Out slots,        // [T, k]
                        Out assigned,     // [T, k]
                        Out counts,       // [E]
                        Out offsets,      // [E + 1]
                        Out choices,      // [rows]
                        Out histograms);  // [kMaxPlanBlocks + 1, E], int32 scratch

// rows[slots[t, j]] = x[t], and unused rows are 0.
using GatherRows = void(In x,        // [T, D]
                        In slots,    // [T, k]
                        In choices,  // [rows]
                        Out rows);   // [rows, D]

// sums[t] = sum over j of weights[t, j] * y[slots[t, j]].
using SumChoices = void(In y,        // [rows, D]
                        In weights,  // [T, k], or None for ones
                        In slots,    // [T, k]
                        Out sums);   // [T, D]

using SumChoicesBackward = void(In grad,            // [T, D]
                                In y,               // [rows, D]
                                In weights,         // [T, k]
                                In slots,           // [T, k]
                                In choices,         // [rows]
                                Out y_grad,         // [rows, D]
                                Out weights_grad);  // [T, k]

// mixture[t] = log of the sum over j of weights[t, j] * softmax(y[slots[t, j]]).
using LogMixture = void(In y,              // [rows, D]
                        In weights,        // [T, k]
                        In slots,          // [T, k]
                        Out mixture,       // [T, D], float32
                        Out normalizers);  // [T, k, 3], a Normalizer for each choice

// With r_j = exp(term_j - mixture), and R_j the sum of grad * r_j over the columns:
// y_grad_j = grad * r_j - softmax(y_j) * R_j, and weights_grad_j = R_j / w_j.
using LogMixtureBackward = void(In grad,            // [T, D], float32
                                In y,               // [rows, D]
                                In weights,         // [T, k]
                                In slots,           // [T, k]
                                In choices,         // [rows]
                                In mixture,         // [T, D], float32
                                In normalizers,     // [T, k, 3]
                                Out y_grad,         // [rows, D]
                                Out weights_grad);  // [T, k]

// What turns a choice's row into its terms of the log mixture. The peak is kept apart from the log
// of the sum below it, so that large values cost no digits.
struct Normalizer {
  float peak, log_sum, log_weight;

  template <class X>
  FK_SHARED X log_softmax(X y) const {
    return y - peak - log_sum;
  }
  template <class X>
  FK_SHARED X term(X y) const {
    return log_softmax(y) + log_weight;
  }
};

// A plan is a stable counting sort, in which up to this many workers take a segment of the queue.
constexpr int kMaxPlanBlocks = 128;

// One round of queueing. In round -1 every choice asks for its own expert. In round r >= 0, each
// token offers its first dropped choice to fallback[token, r].
struct Queue {
  struct Entry {
    int64_t choice, expert;  // the expert is unchecked; -1 asks for nothing
  };

  const int64_t* indices;   // [T, k]
  const int64_t* order;     // [T] or null
  const int64_t* fallback;  // [T, rounds] or null
  const int64_t* assigned;  // [T, k], by the earlier rounds
  int64_t tokens, k, rounds, this_round;

  FK_SHARED int64_t length() const { return this_round < 0 ? tokens * k : tokens; }

  FK_SHARED Entry at(int64_t place) const {
    // There are fewer than 2^31 choices, and 32-bit division is the faster.
    const int64_t j = uint32_t(place) / uint32_t(tokens), position = place - j * tokens;
    const int64_t token = order ? order[position] : position;
    if (this_round < 0) return {token * k + j, indices[token * k + j]};
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice)
      if (indices[choice] >= 0 && assigned[choice] < 0)
        return {choice, fallback[token * rounds + this_round]};
    return {-1, -1};
  }
};

inline Queue first_round(In indices, In order, In fallback, Out assigned) {
  return {
      indices.as<int64_t>(), order.as<int64_t>(), fallback.as<int64_t>(), assigned.as<int64_t>(),
      indices.size[0],       indices.size[1],     fallback.size[1],       -1};
}

// Whether `index` is one of `count` things; -1 is not.
FK_SHARED bool within(int64_t index, int64_t count) { return uint64_t(index) < uint64_t(count); }

}  // namespace fk
