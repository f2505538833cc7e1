// The top-k choice and its gradient, for up to kLanes tokens at a time: one in each lane.
// Tokens are numbered through all routers.
#pragma once

#include "cpu/gate/lanes.h"
#include "cpu/parallel.h"

namespace fk::FK_ISA {

// For sums of many terms, whose last digits the softmax turns into relative errors.
using DoubleVec = double __attribute__((vector_size(8 * kLanes)));
FK_INLINE DoubleVec to_doubles(Vec x) { return __builtin_convertvector(x, DoubleVec); }
FK_INLINE Vec to_floats(const DoubleVec& x) { return __builtin_convertvector(x, Vec); }

// Waking the other threads takes longer than a kernel of fewer multiplications than this.
inline void stay_on_one_thread_if_small(int64_t work) {
  if (work < 1 << 18) thread_count = 1;
}

// The lanes of the tokens that are not masked, going by their first choice.
inline IntVec real_tokens(In indices, int64_t first, int64_t count) {
  const int64_t k = indices.size[indices.rank - 1];
  IntVec real{};
  for (int lane = 0; lane < count; ++lane)
    real[lane] = -(indices.as<int64_t>()[(first + lane) * k] >= 0);
  return real;
}

// The best few of each lane's values: NaN first, and a tie goes to the lower index.
class Ranking {
 public:
  Ranking(int64_t experts, int64_t places)
      : expert(places), value(places), experts_(experts), places_(places), keys_(experts) {}

  // `admitted` [groups] bars the equal runs of experts for which a lane of it is 0.
  void rank(const Vec* values, int64_t count, const IntVec* admitted = nullptr, int64_t groups = 1);

  const Buffer<IntVec> expert;
  const Buffer<Vec> value;

 private:
  void rank_by_scanning();
  void rank_by_sorting(int64_t count);

  const int64_t experts_, places_;
  const Buffer<IntVec> keys_;
};

// Together, the Rule of fusemoe_kernels/ops/gate/gating.py.
struct Weighting {
  bool sigmoid, renormalize;
  float scale;

  // Otherwise a weight depends only on the chosen logits.
  bool reads_all_logits() const { return !sigmoid && !renormalize; }
};
struct Rule {
  int64_t k;
  Weighting weighting;
  int64_t expert_groups, top_groups;
};

class Selector {
 public:
  Selector(In noise, In token_mask, In selection_bias, const Rule& rule, Out weights, Out indices,
           Out logits);

  // Writes the three outputs of these tokens, from the `logits` that the caller has filled.
  void select(int64_t first, int64_t count);

  const int64_t experts, k;
  const Buffer<Vec> logits;  // [E]

 private:
  void rank_by_scores(const Vec* noisy, int64_t first, int64_t count);
  void add_bias(int64_t first, int64_t count);
  void admit_best_groups(int64_t count);
  void weigh(const Vec* noisy, IntVec real);

  In noise_, token_mask_, bias_;
  const Rule rule_;
  const bool needs_scores_;  // or the logits alone give the order
  Out weights_, indices_, logits_;
  const Buffer<Vec> noisy_, scores_;  // [E]
  const Buffer<Vec> shares_;          // [k]
  const Buffer<Vec> ratings_;         // [expert_groups]
  const Buffer<IntVec> admitted_;     // [expert_groups]
  Ranking ranking_, group_ranking_;
};

// What the forward pass made, and the gradients that came back. Either gradient may be None.
struct SavedChoice {
  In weights, indices, logits, noise, weights_grad, logits_grad;
  Weighting weighting;
};

// The whole gradient of the logits, which is 0 for masked tokens.
class LogitGradient {
 public:
  explicit LogitGradient(const SavedChoice& saved);

  void compute(int64_t first, int64_t count);
  // Makes a sparse result dense.
  void spread();

  const int64_t experts, k;
  IntVec real{};
  bool sparse = false;          // only the chosen experts have a gradient
  const Buffer<IntVec> expert;  // [k], and 0 for masked tokens
  const Buffer<Vec> of_chosen;  // [k], if sparse
  const Buffer<Vec> of_expert;  // [E], if not

 private:
  void through_weights(int64_t first, int64_t count);
  void read_noisy(int64_t first, int64_t count);
  void add_chosen();

  const SavedChoice saved_;
  const Buffer<Vec> weights_, noisy_, noise_;
};

}  // namespace fk::FK_ISA
