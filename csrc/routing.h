// The routing kernels' signatures, and the logic that their CPU and CUDA versions share.
// RoutingPlan, in fusemoe_kernels/ops/routing/plan.py, is the glossary of the index arrays.
#pragma once

#include "tensor.h"

namespace fk {

// `order` [T] lists the tokens as they queue, or is None. `table` is scratch.
using PlanRoutes = void(In indices, In order, In fallback, int64_t experts, int64_t capacity,
                        int64_t rows, bool padded, Out slots, Out ended, Out counts, Out offsets,
                        Out choices, Out table);
// rows[slots[t, j]] = x[t], and unused rows are 0.
using GatherRows = void(In x, In slots, In choices, Out rows);
// sums[t] = sum over j of weights[t, j] * y[slots[t, j]]. No weights means ones.
using SumChoices = void(In y, In weights, In slots, Out sums);
using SumChoicesBackward = void(In grad, In y, In weights, In slots, In choices, Out y_grad,
                                Out weights_grad);
// mixture[t] = log of the sum over j of weights[t, j] * softmax(y[slots[t, j]]).
using LogMixture = void(In y, In weights, In slots, Out mixture, Out normalizers);
// With r_j = exp(term_j - mixture), and R_j the sum of grad * r_j over the columns:
// y_grad_j = grad * r_j - softmax(y_j) * R_j, and weights_grad_j = R_j / w_j.
using LogMixtureBackward = void(In grad, In y, In weights, In slots, In choices, In mixture,
                                In normalizers, Out y_grad, Out weights_grad);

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

// A plan is a stable counting sort, in which up to this many workers take a stretch of the queue.
constexpr int kMaxPlanBlocks = 128;

// One round of queueing. In round -1 every choice asks for its own expert. In round r >= 0, each
// token offers its first dropped choice to fallback[token, r].
struct Queue {
  struct Entry {
    int64_t choice, expert;  // the expert is unchecked; -1 asks for nothing
  };

  const int64_t *indices, *order, *fallback, *ended;
  int64_t tokens, k, rounds, turn;  // turn: the round in hand

  FK_SHARED int64_t length() const { return turn < 0 ? tokens * k : tokens; }

  FK_SHARED Entry at(int64_t place) const {
    // There are fewer than 2^31 choices, and 32-bit division is the faster.
    const int64_t j = uint32_t(place) / uint32_t(tokens), position = place - j * tokens;
    const int64_t token = order ? order[position] : position;
    if (turn < 0) return {token * k + j, indices[token * k + j]};
    for (int64_t choice = token * k; choice < (token + 1) * k; ++choice)
      if (indices[choice] >= 0 && ended[choice] < 0)
        return {choice, fallback[token * rounds + turn]};
    return {-1, -1};
  }
};

inline Queue first_round(In indices, In order, In fallback, Out ended) {
  return {indices.as<int64_t>(), order.as<int64_t>(), fallback.as<int64_t>(), ended.as<int64_t>(),
          indices.size[0],       indices.size[1],     fallback.size[1],       -1};
}

// Whether `index` is one of `count` things; -1 is not.
FK_SHARED bool within(int64_t index, int64_t count) { return uint64_t(index) < uint64_t(count); }

}  // namespace fk
