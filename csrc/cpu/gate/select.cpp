#include "cpu/gate/select.h"

#include <vector>

#include "cpu/gate/kernels.h"
#include "cpu/simd_math.h"

namespace fk::FK_ISA {
namespace {

constexpr int32_t kTaken = std::numeric_limits<int32_t>::min(), kNaN = ~kTaken;
constexpr int64_t kTaskTokens = 128;

// Turns a float's bits into an integer of the same order, and back.
FK_INLINE IntVec flip_negatives(IntVec bits) { return bits ^ ((bits >> 31) & kNaN); }

// An integer in the order of the choice: NaN is highest, and -0 ties with 0.
FK_INLINE IntVec key_of(Vec x) {
  return x == x ? flip_negatives((IntVec)(x + 0.f)) : kNaN + IntVec{};
}

// sigmoid(x) / exp(shift), which keeps its digits where sigmoid(x) itself would underflow.
FK_INLINE Vec sigmoid(Vec x, Vec shift = Vec{}) {
  return exp(min(Vec{}, x) - shift) / (1 + exp(-abs(x)));
}

FK_INLINE Vec highest(const Vec* values, int64_t size) {
  Vec peak = values[0];
  for (int64_t i = 1; i < size; ++i) peak = max(peak, values[i]);
  return peak;
}

// Runs body(first, count, scratch) on each kLanes tokens of a tensor [..., E].
template <class MakeScratch, class Body>
void for_each_token_vector(In logits, MakeScratch&& make_scratch, Body&& body) {
  const int64_t tokens = logits.numel() / logits.size[logits.rank - 1];
  stay_on_one_thread_if_small(32 * logits.numel());
  parallel_tasks(ceil_div(tokens, kTaskTokens), make_scratch, [&](int64_t task, auto& scratch) {
    const int64_t end = std::min(tokens, (task + 1) * kTaskTokens);
    for (int64_t first = task * kTaskTokens; first < end; first += kLanes)
      body(first, std::min<int64_t>(kLanes, end - first), scratch);
  });
}

}  // namespace

void Ranking::rank(const Vec* values, int64_t count, const IntVec* admitted, int64_t groups) {
  for (int64_t e = 0; e < experts_; ++e) keys_[e] = key_of(values[e]);
  for (int64_t group = 0, size = admitted ? experts_ / groups : 0; size && group < groups; ++group)
    for (int64_t e = group * size; e < (group + 1) * size; ++e)
      keys_[e] = admitted[group] ? keys_[e] : kTaken + IntVec{};
  places_ > 24 * count ? rank_by_sorting(count) : rank_by_scanning();
}

void Ranking::rank_by_scanning() {
  IntVec* const keys = keys_.data();
  const int32_t experts = experts_;
  IntVec previous = IntVec{} - 1;
  for (int64_t place = 0; place < places_; ++place) {
    IntVec best = kTaken + IntVec{}, winner{}, number{};
    for (int32_t e = 0; e < experts; ++e, number += 1) {
      const IntVec key = keys[e] = previous == number ? kTaken + IntVec{} : keys[e];
      winner = key > best ? number : winner;
      best = key < best ? best : key;
    }
    expert[place] = previous = winner;
    value[place] = (Vec)flip_negatives(best);
  }
}

void Ranking::rank_by_sorting(int64_t count) {
  std::vector<int64_t> order(experts_);  // the key above the index, so that the best is the least
  std::fill_n(expert.data(), places_, IntVec{});
  std::fill_n(value.data(), places_, Vec{});
  for (int lane = 0; lane < count; ++lane) {
    for (int64_t e = 0; e < experts_; ++e) order[e] = ~keys_[e][lane] * (int64_t{1} << 32) + e;
    std::nth_element(order.begin(), order.begin() + places_ - 1, order.end());
    std::sort(order.begin(), order.begin() + places_);
    for (int64_t place = 0; place < places_; ++place) {
      const int32_t e = expert[place][lane] = uint32_t(order[place]);
      value[place][lane] = ((Vec)flip_negatives(keys_[e]))[lane];
    }
  }
}

Selector::Selector(In noise, In token_mask, In selection_bias, const Rule& rule, Out weights,
                   Out indices, Out logits_out)
    : experts(logits_out.size[logits_out.rank - 1]),
      k(rule.k),
      logits(experts),
      noise_(noise),
      token_mask_(token_mask),
      bias_(selection_bias),
      rule_(rule),
      needs_scores_(selection_bias || rule.expert_groups > 1),
      weights_(weights),
      indices_(indices),
      logits_(logits_out),
      noisy_(noise ? experts : 0),
      scores_(needs_scores_ ? experts : 0),
      shares_(k),
      ratings_(needs_scores_ ? rule.expert_groups : 0),
      admitted_(needs_scores_ ? rule.expert_groups : 0),
      ranking_(experts, k),
      group_ranking_(needs_scores_ ? rule.expert_groups : 0, needs_scores_ ? rule.top_groups : 0) {}

void Selector::select(int64_t first, int64_t count) {
  IntVec real = IntVec{} - 1;
  if (token_mask_) {
    for (int lane = 0; lane < count; ++lane)
      real[lane] = -(token_mask_.as<uint8_t>()[first + lane] != 0);
    for (int64_t e = 0; e < experts; ++e) logits[e] = real ? logits[e] : Vec{};
  }
  write_lanes(logits.data(), logits_, first, count);

  Vec* const noisy = noise_ ? noisy_.data() : logits.data();
  if (noise_) {
    read_lanes(noise_, first, count, noisy);
    for (int64_t e = 0; e < experts; ++e) noisy[e] += logits[e];
  }
  needs_scores_ ? rank_by_scores(noisy, first, count) : ranking_.rank(noisy, count);
  weigh(noisy, real);
  write_lanes(shares_.data(), weights_, first, count);

  int64_t* const indices = indices_.as<int64_t>() + first * k;
  for (int64_t j = 0, stride = k; j < stride; ++j) {
    const IntVec chosen = real ? ranking_.expert[j] : IntVec{} - 1;
    for (int lane = 0; lane < count; ++lane) indices[lane * stride + j] = chosen[lane];
  }
}

// Leaves the chosen logits, and not their biased scores, in the ranking's values.
void Selector::rank_by_scores(const Vec* noisy, int64_t first, int64_t count) {
  if (rule_.weighting.sigmoid) {
    for (int64_t e = 0; e < experts; ++e) scores_[e] = 1 / (1 + exp(-noisy[e]));
  } else {
    const Vec peak = highest(noisy, experts);
    DoubleVec sum{};
    for (int64_t e = 0; e < experts; ++e) sum += to_doubles(scores_[e] = exp(noisy[e] - peak));
    for (int64_t e = 0; e < experts; ++e) scores_[e] /= to_floats(sum);
  }
  if (bias_) add_bias(first, count);
  const bool limited = rule_.expert_groups > 1;
  if (limited) admit_best_groups(count);
  ranking_.rank(bias_ ? scores_.data() : noisy, count, limited ? admitted_.data() : nullptr,
                rule_.expert_groups);
  for (int64_t j = 0; j < k && bias_; ++j)
    for (int lane = 0; lane < count; ++lane)
      ranking_.value[j][lane] = noisy[ranking_.expert[j][lane]][lane];
}

void Selector::add_bias(int64_t first, int64_t count) {
  const int64_t run = logits_.numel() / bias_.numel();  // the tokens that share a row of the bias
  for (int64_t row = first / run; row * run < first + count; ++row) {
    const IntVec own = (lane_numbers() >= int32_t(std::max<int64_t>(row * run - first, 0))) &
                       (lane_numbers() < int32_t(std::min(count, (row + 1) * run - first)));
    const float* const bias = bias_.as<float>() + row * experts;
    for (int64_t e = 0; e < experts; ++e) scores_[e] = own ? scores_[e] + bias[e] : scores_[e];
  }
}

void Selector::admit_best_groups(int64_t count) {
  const int64_t size = experts / rule_.expert_groups;
  for (int64_t group = 0; group < rule_.expert_groups; ++group) {
    IntVec best = kTaken + IntVec{}, second = best;
    for (int64_t e = group * size; e < (group + 1) * size; ++e) {
      const IntVec key = key_of(scores_[e]), lower = key < best ? key : best;
      second = lower > second ? lower : second;
      best = key > best ? key : best;
    }
    ratings_[group] = (Vec)flip_negatives(best) + (size > 1 ? (Vec)flip_negatives(second) : Vec{});
  }
  group_ranking_.rank(ratings_.data(), count);
  std::fill_n(admitted_.data(), rule_.expert_groups, IntVec{});
  for (int64_t place = 0; place < rule_.top_groups; ++place)
    for (int lane = 0; lane < kLanes; ++lane)
      admitted_[group_ranking_.expert[place][lane]][lane] = -1;
}

// Turns the chosen logits into `shares_`.
void Selector::weigh(const Vec* noisy, IntVec real) {
  const Weighting weighting = rule_.weighting;
  const Vec* const chosen = ranking_.value.data();
  Vec peak = chosen[0];
  if (needs_scores_) peak = weighting.renormalize ? highest(chosen, k) : highest(noisy, experts);
  const Vec shift = weighting.renormalize ? min(Vec{}, peak) : Vec{};
  for (int64_t j = 0; j < k; ++j)
    shares_[j] = weighting.sigmoid ? sigmoid(chosen[j], shift) : exp(chosen[j] - peak);
  DoubleVec total{};
  if (weighting.renormalize)
    for (int64_t j = 0; j < k; ++j) total += to_doubles(shares_[j]);
  else if (weighting.sigmoid)
    total += 1;
  else
    for (int64_t e = 0; e < experts; ++e) total += to_doubles(exp(noisy[e] - peak));
  for (int64_t j = 0; j < k; ++j)
    shares_[j] = real ? shares_[j] / to_floats(total) * weighting.scale : Vec{};
}

LogitGradient::LogitGradient(const SavedChoice& saved)
    : experts(saved.logits.size[saved.logits.rank - 1]),
      k(saved.weights.size[saved.weights.rank - 1]),
      expert(k),
      of_chosen(k),
      of_expert(experts),
      saved_(saved),
      weights_(k),
      noisy_(saved.weighting.sigmoid || !saved.weighting.renormalize ? experts : 0),
      noise_(saved.noise ? experts : 0) {}

void LogitGradient::compute(int64_t first, int64_t count) {
  real = real_tokens(saved_.indices, first, count);
  sparse = true;
  if (saved_.logits_grad) {  // torch.compile passes zeros for logits that were not used
    read_lanes(saved_.logits_grad, first, count, of_expert.data());
    IntVec used{};
    for (int64_t e = 0; e < experts; ++e) used |= of_expert[e] != 0;
    sparse = !any(used);
  }
  if (saved_.weights_grad)
    through_weights(first, count);
  else if (!saved_.logits_grad)
    spread();
  else
    sparse = false;
  Vec* const result = sparse ? of_chosen.data() : of_expert.data();
  for (int64_t i = 0; i < (sparse ? k : experts); ++i) result[i] = real ? result[i] : Vec{};
}

void LogitGradient::through_weights(int64_t first, int64_t count) {
  const int64_t* const indices = saved_.indices.as<int64_t>() + first * k;
  std::fill_n(expert.data(), k, IntVec{});
  for (int lane = 0; lane < count; ++lane)
    for (int64_t j = 0; j < k; ++j)
      expert[j][lane] = std::clamp<int64_t>(indices[lane * k + j], 0, experts - 1);
  read_lanes(saved_.weights, first, count, weights_.data());
  read_lanes(saved_.weights_grad, first, count, of_chosen.data());

  // Weights with a fixed sum are blind to a constant added to their gradients. Subtracting the
  // heaviest weight's gradient avoids a cancellation when that weight is nearly the whole sum.
  const Weighting weighting = saved_.weighting;
  Vec shift{}, heaviest = splat(-1);
  for (int64_t j = 0; j < k && weighting.renormalize; ++j) {
    shift = weights_[j] > heaviest ? of_chosen[j] : shift;
    heaviest = max(weights_[j], heaviest);
  }
  DoubleVec sum{};
  for (int64_t j = 0; j < k; ++j)
    sum += to_doubles(of_chosen[j] = weights_[j] * (of_chosen[j] - shift));
  const Vec mean = to_floats(sum);

  if (weighting.renormalize)
    for (int64_t j = 0; j < k; ++j) of_chosen[j] -= weights_[j] * (mean / weighting.scale);
  if (weighting.sigmoid) {  // so far it is the gradient of the sigmoid's log
    if (saved_.noise) read_noisy(first, count);
    for (int64_t j = 0; j < k; ++j) {
      Vec logit = saved_.noise ? Vec{} : gather_lanes(saved_.logits, first, count, expert[j]);
      for (int lane = 0; lane < count && saved_.noise; ++lane)
        logit[lane] = noisy_[expert[j][lane]][lane];
      of_chosen[j] *= sigmoid(-logit);
    }
  }
  if (weighting.reads_all_logits()) {
    read_noisy(first, count);
    const Vec peak = highest(noisy_.data(), experts);
    DoubleVec total{};
    for (int64_t e = 0; e < experts; ++e) total += to_doubles(noisy_[e] = exp(noisy_[e] - peak));
    const Vec pull = mean / to_floats(total);
    for (int64_t e = 0; e < experts; ++e)
      of_expert[e] = (sparse ? Vec{} : of_expert[e]) - pull * noisy_[e];
    sparse = false;
  }
  if (!sparse) add_chosen();
}

void LogitGradient::read_noisy(int64_t first, int64_t count) {
  read_lanes(saved_.logits, first, count, noisy_.data());
  if (!saved_.noise) return;
  read_lanes(saved_.noise, first, count, noise_.data());
  for (int64_t e = 0; e < experts; ++e) noisy_[e] += noise_[e];
}

void LogitGradient::spread() {
  if (!sparse) return;
  sparse = false;
  std::fill_n(of_expert.data(), experts, Vec{});
  if (saved_.weights_grad) add_chosen();
}

void LogitGradient::add_chosen() {
  for (int64_t j = 0; j < k; ++j)
    for (int lane = 0; lane < kLanes; ++lane)
      of_expert[expert[j][lane]][lane] += of_chosen[j][lane];
}

void select_forward(In given, In noise, In token_mask, In selection_bias, int64_t k, bool sigmoid,
                    bool renormalize, double scale, int64_t expert_groups, int64_t top_groups,
                    Out weights, Out indices, Out logits) {
  const Rule rule{k, {sigmoid, renormalize, float(scale)}, expert_groups, top_groups};
  for_each_token_vector(
      logits,
      [&] { return Selector(noise, token_mask, selection_bias, rule, weights, indices, logits); },
      [&](int64_t first, int64_t count, Selector& selector) {
        read_lanes(given, first, count, selector.logits.data());
        selector.select(first, count);
      });
}

void select_backward(In weights, In indices, In logits, In noise, In weights_grad, In logits_grad,
                     bool sigmoid, bool renormalize, double scale, Out grad) {
  const SavedChoice saved{weights,
                          indices,
                          logits,
                          noise,
                          weights_grad,
                          logits_grad,
                          {sigmoid, renormalize, float(scale)}};
  for_each_token_vector(
      logits, [&] { return LogitGradient(saved); },
      [&](int64_t first, int64_t count, LogitGradient& gradient) {
        gradient.compute(first, count);
        gradient.spread();
        write_lanes(gradient.of_expert.data(), grad, first, count);
      });
}

}  // namespace fk::FK_ISA
