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

void Ranking::rank(const Vec* values, int64_t count) {
  for (int64_t e = 0; e < experts_; ++e) {
    const Vec x = values[e] + 0.f;  // -0 ties with 0
    keys_[e] = x == x ? flip_negatives((IntVec)x) : kNaN + IntVec{};
  }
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

Selector::Selector(In noise, In token_mask, bool over_all, Out weights, Out indices, Out logits)
    : experts(logits.size[logits.rank - 1]),
      k(weights.size[weights.rank - 1]),
      scores(experts),
      noise_(noise),
      token_mask_(token_mask),
      over_all_(over_all),
      weights_(weights),
      indices_(indices),
      logits_(logits),
      noisy_(noise ? experts : 0),
      shares_(k),
      ranking_(experts, k) {}

void Selector::select(int64_t first, int64_t count) {
  IntVec real = IntVec{} - 1;
  if (token_mask_) {
    for (int lane = 0; lane < count; ++lane)
      real[lane] = -(token_mask_.as<uint8_t>()[first + lane] != 0);
    for (int64_t e = 0; e < experts; ++e) scores[e] = real ? scores[e] : Vec{};
  }
  write_lanes(scores.data(), logits_, first, count);

  Vec* const noisy = noise_ ? noisy_.data() : scores.data();
  if (noise_) {
    read_lanes(noise_, first, count, noisy);
    for (int64_t e = 0; e < experts; ++e) noisy[e] += scores[e];
  }
  ranking_.rank(noisy, count);

  const Vec peak = ranking_.value[0];
  DoubleVec total{};
  for (int64_t j = 0; j < k; ++j) shares_[j] = exp(ranking_.value[j] - peak);
  if (over_all_)
    for (int64_t e = 0; e < experts; ++e) total += to_doubles(exp(noisy[e] - peak));
  else
    for (int64_t j = 0; j < k; ++j) total += to_doubles(shares_[j]);
  for (int64_t j = 0; j < k; ++j) shares_[j] = real ? shares_[j] / to_floats(total) : Vec{};
  write_lanes(shares_.data(), weights_, first, count);

  int64_t* const indices = indices_.as<int64_t>() + first * k;
  for (int64_t j = 0, stride = k; j < stride; ++j) {
    const IntVec chosen = real ? ranking_.expert[j] : IntVec{} - 1;
    for (int lane = 0; lane < count; ++lane) indices[lane * stride + j] = chosen[lane];
  }
}

LogitGradient::LogitGradient(const SavedChoice& saved)
    : experts(saved.logits.size[saved.logits.rank - 1]),
      k(saved.weights.size[saved.weights.rank - 1]),
      expert(k),
      of_chosen(k),
      of_expert(experts),
      saved_(saved),
      weights_(k),
      noisy_(saved.over_all ? experts : 0),
      noise_(saved.over_all && saved.noise ? experts : 0) {}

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

  // Weights that sum to 1 ignore a shift of their gradient; this one saves the best one's digits.
  const Vec shift = saved_.over_all ? Vec{} : of_chosen[0];
  DoubleVec sum{};
  for (int64_t j = 0; j < k; ++j)
    sum += to_doubles(of_chosen[j] = weights_[j] * (of_chosen[j] - shift));
  const Vec mean = to_floats(sum);

  if (saved_.over_all) {
    read_lanes(saved_.logits, first, count, noisy_.data());
    if (saved_.noise) read_lanes(saved_.noise, first, count, noise_.data());
    Vec peak = splat(-kInfinity);
    for (int64_t e = 0; e < experts; ++e)
      peak = max(peak, saved_.noise ? noisy_[e] += noise_[e] : noisy_[e]);
    for (int64_t e = 0; e < experts; ++e)
      of_expert[e] = (sparse ? Vec{} : of_expert[e]) - mean * weights_[0] * exp(noisy_[e] - peak);
    sparse = false;
  } else {
    for (int64_t j = 0; j < k; ++j) of_chosen[j] -= weights_[j] * mean;
  }
  if (!sparse) add_chosen();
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

void select_forward(In scores, In noise, In token_mask, int64_t, bool over_all, Out weights,
                    Out indices, Out logits) {
  for_each_token_vector(
      logits, [&] { return Selector(noise, token_mask, over_all, weights, indices, logits); },
      [&](int64_t first, int64_t count, Selector& selector) {
        read_lanes(scores, first, count, selector.scores.data());
        selector.select(first, count);
      });
}

void select_backward(In weights, In indices, In logits, In noise, In weights_grad, In logits_grad,
                     bool over_all, Out grad) {
  const SavedChoice saved{weights, indices, logits, noise, weights_grad, logits_grad, over_all};
  for_each_token_vector(
      logits, [&] { return LogitGradient(saved); },
      [&](int64_t first, int64_t count, LogitGradient& gradient) {
        gradient.compute(first, count);
        gradient.spread();
        write_lanes(gradient.of_expert.data(), grad, first, count);
      });
}

}  // namespace fk::FK_ISA
