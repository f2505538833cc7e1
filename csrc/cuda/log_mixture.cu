// The log of a mixture of softmaxes; csrc/routing.h has the formulas.
#include <cfloat>
#include <cmath>

#include "cuda/rows.cuh"

namespace fk::cuda {
namespace {

// A choice of weight 0 counts as dropped.
__device__ int64_t counted_row(const Routes& routes, const float* weights, int64_t choice) {
  const int64_t row = routes.row_of(choice);
  return row >= 0 && weights[choice] != 0 ? row : -1;
}

template <class P>
__global__ void normalizer_kernel(Routes routes, Team team,
                                  const P* y,                 // [rows, packs]
                                  const float* weights,       // [T, k]
                                  Normalizer* normalizers) {  // [T, k], out
  const int64_t choice = team.choice(), row = counted_row(routes, weights, choice);
  const auto each_value = [&](auto visit) {
    for (int64_t pack = team.member(); row >= 0 && pack < routes.packs; pack += team.size) {
      const P values = y[row * routes.packs + pack];
      for (int i = 0; i < P::kSize; ++i) visit(values[i]);
    }
  };
  float peak = -INFINITY, sum = 0;
  each_value([&](float x) { peak = fmaxf(peak, x); });
  peak = team.reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  each_value([&](float x) { sum += expf(x - peak); });
  sum = team.sum(sum);
  if (team.member() == 0 && choice < routes.tokens * routes.k)
    normalizers[choice] =
        row < 0 ? Normalizer{} : Normalizer{peak, logf(sum), logf(weights[choice])};
}

template <class P>
__global__ void mixture_kernel(Routes routes,
                               const P* y,                     // [rows, packs]
                               const float* weights,           // [T, k]
                               const Normalizer* normalizers,  // [T, k]
                               typename P::Floats* mixture) {  // [T, packs], out
  if (thread_number() >= routes.tokens * routes.packs) return;
  const int64_t token = thread_number() / routes.packs, pack = thread_number() % routes.packs;
  bool alive = false;
  const auto each_term = [&](auto visit) {
    for (int64_t choice = token * routes.k; choice < (token + 1) * routes.k; ++choice) {
      const int64_t row = counted_row(routes, weights, choice);
      if (row < 0) continue;
      alive = true;
      const P values = y[row * routes.packs + pack];
      const Normalizer normalizer = normalizers[choice];
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) visit(i, normalizer.term(values[i]));
    }
  };
  float peaks[P::kSize], sums[P::kSize] = {};
  for (float& peak : peaks) peak = -FLT_MAX;
  each_term([&](int i, float term) { peaks[i] = fmaxf(peaks[i], term); });
  each_term([&](int i, float term) { sums[i] += expf(term - peaks[i]); });
  typename P::Floats result;
  for (int i = 0; i < P::kSize; ++i) result.set(i, alive ? peaks[i] + logf(sums[i]) : 0);
  mixture[thread_number()] = result;
}

template <class P>
__global__ void mixture_backward_kernel(Routes routes, Team team,
                                        const typename P::Floats* grad,     // [T, packs]
                                        const P* y,                         // [rows, packs]
                                        const float* weights,               // [T, k]
                                        const int64_t* choices,             // [rows]
                                        const typename P::Floats* mixture,  // [T, packs]
                                        const Normalizer* normalizers,      // [T, k]
                                        P* y_grad,                          // [rows, packs], out
                                        float* weights_grad) {              // [T, k], out
  zero_unused_rows(routes, choices, y_grad);
  const int64_t choice = team.choice(), row = routes.row_of(choice);
  const bool counted = counted_row(routes, weights, choice) >= 0;
  const Normalizer normalizer = counted ? normalizers[choice] : Normalizer{};
  const int64_t token_start = counted ? choice / routes.k * routes.packs : 0;
  // Calls visit(i, y, grad * share) for each element of a pack.
  const auto each_share = [&](int64_t pack, auto visit) {
    const P values = y[row * routes.packs + pack];
    const typename P::Floats g = grad[token_start + pack], mixed = mixture[token_start + pack];
#pragma unroll
    for (int i = 0; i < P::kSize; ++i)
      visit(i, values[i], g[i] * expf(normalizer.term(values[i]) - fmaxf(mixed[i], -FLT_MAX)));
  };

  float total = 0;
  for (int64_t pack = team.member(); counted && pack < routes.packs; pack += team.size)
    each_share(pack, [&](int, float, float share) { total += share; });
  total = team.sum(total);
  for (int64_t pack = team.member(); row >= 0 && pack < routes.packs; pack += team.size) {
    P result{};
    if (counted)
      each_share(pack, [&](int i, float x, float share) {
        result.set(i, share - expf(normalizer.log_softmax(x)) * total);
      });
    y_grad[row * routes.packs + pack] = result;
  }
  if (team.member() == 0 && choice < routes.tokens * routes.k)
    weights_grad[choice] = counted ? total / weights[choice] : 0;
}

}  // namespace

void log_mixture(In y, In weights, In slots, Out mixture, Out normalizers) {
  with_pack_type({y, mixture}, [&](auto pack) {
    using P = decltype(pack);
    const Routes routes = routes_of<P>(slots, y);
    const Team team(routes);
    launch(normalizer_kernel<P>, team.blocks(routes), Team::kSharedBytes, routes, team, y.as<P>(),
           weights.as<float>(), normalizers.as<Normalizer>());
    launch(mixture_kernel<P>, routes.token_blocks(), 0, routes, y.as<P>(), weights.as<float>(),
           normalizers.as<Normalizer>(), mixture.as<typename P::Floats>());
  });
}

void log_mixture_backward(In grad, In y, In weights, In slots, In choices, In mixture,
                          In normalizers, Out y_grad, Out weights_grad) {
  with_pack_type({y, grad, mixture, y_grad}, [&](auto pack) {
    using P = decltype(pack);
    using Floats = typename P::Floats;
    const Routes routes = routes_of<P>(slots, y);
    const Team team(routes);
    launch(mixture_backward_kernel<P>, routes.and_row_blocks(team.blocks(routes)),
           Team::kSharedBytes, routes, team, grad.as<Floats>(), y.as<P>(), weights.as<float>(),
           choices.as<int64_t>(), mixture.as<Floats>(), normalizers.as<Normalizer>(),
           y_grad.as<P>(), weights_grad.as<float>());
  });
}

}  // namespace fk::cuda
