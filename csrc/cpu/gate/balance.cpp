// The balance losses. Each is a function of two sums over a group's tokens, for every expert:
//   mass: its weights (cv2) or its probabilities (the others);
//   load: the tokens that chose it or, with noise, the chance that each would under new noise.
// The forward pass also finds the loss's slope in both, which leaves the backward no sum to take.
#include <numeric>
#include <string>
#include <vector>

#include "cpu/gate/kernels.h"
#include "cpu/gate/select.h"
#include "cpu/simd_math.h"

namespace fk::FK_ISA {
namespace {

constexpr int64_t kTaskTokens = 512;

// The standard normal distribution function, by the Chebyshev fit of erfc in Numerical Recipes.
FK_INLINE Vec normal_cdf(Vec x) {
  const Vec z = abs(x) * 0.70710678f, t = 1.f / (1.f + 0.5f * z);
  Vec series = t * 0.17087277f - 0.82215223f;
  for (const float term : {1.48851587f, -1.13520398f, 0.27886807f, -0.18628806f, 0.09678418f,
                           0.37409196f, 1.00002368f, -1.26551223f})
    series = series * t + term;
  const Vec tail = 0.5f * t * exp(series - z * z);
  return x < 0 ? tail : 1.f - tail;
}

// kLanes tokens' values for each expert, a lane for each token.
struct TokenLanes {
  In logits, noise, noise_scale;
  const int64_t experts, k;
  const Buffer<Vec> values{experts}, noisy{experts}, scales{experts};
  Ranking ranking{experts, noise ? k + 1 : 0};

  // values = the softmax of the logits, or 0 for a masked token.
  void read_probabilities(int64_t first, int64_t count, IntVec real) {
    read_lanes(logits, first, count, values.data());
    Vec peak = values[0];
    for (int64_t e = 1; e < experts; ++e) peak = max(peak, values[e]);
    DoubleVec total{};
    for (int64_t e = 0; e < experts; ++e) total += to_doubles(values[e] = exp(values[e] - peak));
    const Vec inverse = 1.f / to_floats(total);
    for (int64_t e = 0; e < experts; ++e) values[e] = real ? values[e] * inverse : Vec{};
  }

  // values = each logit's lead over the noisy logit that it has to beat, in noise deviations.
  void read_margins(int64_t first, int64_t count) {
    read_lanes(logits, first, count, values.data());
    read_lanes(noise, first, count, noisy.data());
    read_lanes(noise_scale, first, count, scales.data());
    for (int64_t e = 0; e < experts; ++e) noisy[e] += values[e];
    ranking.rank(noisy.data(), count);
    for (int64_t e = 0; e < experts; ++e)
      values[e] = (values[e] - (is_in(e) ? ranking.value[k] : ranking.value[k - 1])) / scales[e];
  }

  IntVec is_in(int64_t e) const { return noisy[e] > ranking.value[k]; }
};

// Runs body(task, group, first, end, lanes) on stretches of each group's tokens.
template <class Body>
void for_each_stretch(In indices, In logits, In noise, In noise_scale, int64_t groups,
                      Body&& body) {
  const int64_t tokens = logits.size[0] / groups, tasks = ceil_div(tokens, kTaskTokens);
  stay_on_one_thread_if_small(16 * logits.numel());
  parallel_tasks(
      groups * tasks,
      [&] {
        return TokenLanes{logits, noise, noise_scale, logits.size[1], indices.size[1]};
      },
      [&](int64_t task, TokenLanes& lanes) {
        const int64_t group = task / tasks, first = group * tokens + task % tasks * kTaskTokens;
        body(task, group, first, std::min(first + kTaskTokens, (group + 1) * tokens), lanes);
      });
}

// Calls body(choice, expert) for each choice of these tokens that names an expert.
template <class Body>
void for_each_choice(In indices, int64_t experts, int64_t first, int64_t end, Body&& body) {
  const int64_t k = indices.size[1];
  for (int64_t choice = first * k; choice < end * k; ++choice) {
    const int64_t e = indices.as<int64_t>()[choice];
    if (e < -1 || e >= experts)
      throw std::invalid_argument("gating.indices must lie in [-1, " + std::to_string(experts) +
                                  "), got " + std::to_string(e));
    if (e >= 0) body(choice, e);
  }
}

// The unbiased variance of v over its squared mean, and the slope of that in each of v.
double squared_variation(const double* v, int64_t size, double* slopes) {
  const double mean = std::accumulate(v, v + size, 0.0) / size, below = mean * mean + 1e-10;
  const double freedom = std::max<int64_t>(size - 1, 1);
  double ratio = 0;
  for (int64_t e = 0; e < size; ++e) ratio += (v[e] - mean) * (v[e] - mean) / freedom / below;
  for (int64_t e = 0; e < size; ++e)
    slopes[e] = 2 * ((v[e] - mean) / freedom - ratio * mean / size) / below;
  return ratio;
}

double log_or_zero(double p) { return p > 0 ? std::log(p) : 0; }

// `sums` is [groups, 2 E + 1]: mass, load and the number of tokens. `slopes` is [groups, 2, E].
double finish(Loss loss, std::vector<double>& sums, int64_t groups, int64_t experts, int64_t k,
              double coef, float* slopes) {
  const int64_t size = 2 * experts + 1;
  std::vector<double> overall(experts), slope(2 * experts);
  double total = 0, present = 0;
  for (int64_t group = 0; group < groups && loss != kCv2; ++group) {
    double* const usage = &sums[group * size];
    const double tokens = usage[size - 1];
    present += tokens > 0;
    for (int64_t e = 0; e < experts; ++e) overall[e] += usage[e] /= std::max(tokens, 1.0);
  }
  present = std::max(present, 1.0);

  // One group's share of the loss. Fills `slope`.
  const auto group_loss = [&](const double* mass, const double* load, double tokens) {
    const auto mass_times_slope = [&](auto slope_of) {
      for (int64_t e = 0; e < experts; ++e) slope[e] = slope_of(e);
      return std::inner_product(mass, mass + experts, slope.begin(), 0.0);
    };
    switch (loss) {
      case kCv2:
        return squared_variation(mass, experts, &slope[0]) +
               squared_variation(load, experts, &slope[experts]);
      case kCv: {
        const double root = std::sqrt(squared_variation(mass, experts, &slope[0]));
        for (int64_t e = 0; e < experts; ++e) slope[e] = root == 0 ? 0 : slope[e] / (2 * root);
        return root;
      }
      case kSwitch:
        return mass_times_slope([&](int64_t e) { return experts * load[e] / (k * tokens); });
      case kUsage:
        return mass_times_slope([&](int64_t e) { return 2 * mass[e]; }) / 2;
      case kEntropy:
        return mass_times_slope([&](int64_t e) {
          return (log_or_zero(overall[e] / present) - log_or_zero(mass[e])) / present;
        });
    }
    unknown_kind();
  };

  for (int64_t group = 0; group < groups; ++group) {
    const double* const mass = &sums[group * size];
    const double tokens = std::max(mass[size - 1], 1.0);
    total += group_loss(mass, mass + experts, tokens);
    if (loss != kCv2) {
      // A softmax ignores what its slopes have in common, and that would only cost digits.
      const double common = std::inner_product(mass, mass + experts, slope.begin(), 0.0);
      for (int64_t e = 0; e < experts; ++e) slope[e] = (slope[e] - common) / tokens;
    }
    for (int64_t i = 0; i < 2 * experts; ++i) slopes[2 * group * experts + i] = coef * slope[i];
  }
  return coef * total;
}

// The gradient of the smooth load: through each margin's logit, its scale and the logit to beat.
void margins_backward(TokenLanes& lanes, const float* slopes, float grad, int64_t first,
                      int64_t count, IntVec real, Out logits_grad, Out noise_grad, Out scale_grad) {
  lanes.read_margins(first, count);
  Vec of_first_out{}, of_last_in{};
  for (int64_t e = 0; e < lanes.experts; ++e) {
    const Vec margin = lanes.values[e], density = 0.39894228f * exp(-0.5f * margin * margin);
    const Vec pull = real ? grad * slopes[e] * density / lanes.scales[e] : Vec{};
    of_first_out -= lanes.is_in(e) ? pull : Vec{};
    of_last_in -= lanes.is_in(e) ? Vec{} : pull;
    lanes.values[e] = pull;
    lanes.scales[e] = pull == 0 ? Vec{} : -pull * margin;
  }
  const IntVec last_in = lanes.ranking.expert[lanes.k - 1],
               first_out = lanes.ranking.expert[lanes.k];
  for (int e = 0; e < lanes.experts; ++e)
    lanes.values[e] += lanes.noisy[e] = last_in == e     ? of_last_in
                                        : first_out == e ? of_first_out
                                                         : Vec{};
  write_lanes(lanes.values.data(), logits_grad, first, count);
  write_lanes(lanes.noisy.data(), noise_grad, first, count);
  write_lanes(lanes.scales.data(), scale_grad, first, count);
}

}  // namespace

void balance_forward(In weights, In indices, In logits, In noise, In noise_scale, int loss,
                     int64_t groups, double coef, Out total, Out slopes) {
  const int64_t experts = logits.size[1], size = 2 * experts + 1;
  const int64_t tasks = ceil_div(logits.size[0] / groups, kTaskTokens);
  std::vector<double> partials(groups * tasks * size), sums(groups * size);
  const auto add_up = [&](int64_t task, int64_t, int64_t start, int64_t end, TokenLanes& lanes) {
    std::vector<double> own(size);  // neighbouring partials share cache lines
    double *const mass = own.data(), *const load = mass + experts;
    const bool smooth = bool(noise), by_lanes = loss != kCv2 || smooth;
    for_each_choice(indices, experts, start, end, [&](int64_t choice, int64_t e) {
      if (loss == kCv2) mass[e] += weights.as<float>()[choice];
      if (!smooth) ++load[e];
    });
    std::vector<Vec> by_lane(by_lanes ? experts : 0);
    for (int64_t first = start; first < end && by_lanes; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, end - first);
      const IntVec real = real_tokens(indices, first, count);
      own.back() += reduce_sum(real ? splat(1) : Vec{});
      smooth ? lanes.read_margins(first, count) : lanes.read_probabilities(first, count, real);
      for (int64_t e = 0; e < experts; ++e)
        by_lane[e] += !smooth ? lanes.values[e] : real ? normal_cdf(lanes.values[e]) : Vec{};
    }
    for (int64_t e = 0; e < experts && by_lanes; ++e)
      for (int lane = 0; lane < kLanes; ++lane) (smooth ? load : mass)[e] += by_lane[e][lane];
    std::copy(own.begin(), own.end(), &partials[task * size]);
  };
  for_each_stretch(indices, logits, noise, noise_scale, groups, add_up);
  for (int64_t task = 0; task < groups * tasks; ++task)
    for (int64_t i = 0; i < size; ++i) sums[task / tasks * size + i] += partials[task * size + i];
  *total.as<float>() =
      finish(Loss(loss), sums, groups, experts, indices.size[1], coef, slopes.as<float>());
}

void balance_backward(In total_grad, In slopes, In indices, In logits, In noise, In noise_scale,
                      int loss, Out weights_grad, Out logits_grad, Out noise_grad, Out scale_grad) {
  const int64_t experts = logits.size[1], k = indices.size[1];
  const float grad = *total_grad.as<float>();
  const auto spread = [&](int64_t, int64_t group, int64_t start, int64_t end, TokenLanes& lanes) {
    const float* const slope = slopes.as<float>() + 2 * group * experts;
    if (loss == kCv2) {
      float* const to = weights_grad.as<float>();
      std::fill(to + start * k, to + end * k, 0.f);
      for_each_choice(indices, experts, start, end,
                      [&](int64_t choice, int64_t e) { to[choice] = grad * slope[e]; });
      if (!noise) return;
    }
    for (int64_t first = start; first < end; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, end - first);
      const IntVec real = real_tokens(indices, first, count);
      if (noise) {
        margins_backward(lanes, slope + experts, grad, first, count, real, logits_grad, noise_grad,
                         scale_grad);
        continue;
      }
      lanes.read_probabilities(first, count, real);
      Vec mean{};
      for (int64_t e = 0; e < experts; ++e) mean += lanes.values[e] * slope[e];
      for (int64_t e = 0; e < experts; ++e)
        lanes.values[e] = real ? lanes.values[e] * (slope[e] - mean) * grad : Vec{};
      write_lanes(lanes.values.data(), logits_grad, first, count);
    }
  };
  for_each_stretch(indices, logits, noise, noise_scale, slopes.size[0], spread);
}

}  // namespace fk::FK_ISA
