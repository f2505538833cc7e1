// Dispatch and combine. Every output element has one writer, so there are no atomics.
#include "cuda/rows.cuh"

namespace fk::cuda {
namespace {

// By token and not by row, so that x is read once.
template <class P>
__global__ void gather_kernel(Routes routes,
                              const P* __restrict__ x,  // [T, packs]
                              const int64_t* choices,   // [rows]
                              P* __restrict__ rows) {   // [rows, packs], out
  zero_unused_rows(routes, choices, rows);
  if (thread_number() >= routes.tokens * routes.packs) return;
  const int64_t token = thread_number() / routes.packs, pack = thread_number() % routes.packs;
  const P values = x[thread_number()];
#pragma unroll 4
  for (int64_t choice = token * routes.k; choice < (token + 1) * routes.k; ++choice)
    if (const int64_t row = routes.row_of(choice); row >= 0)
      rows[row * routes.packs + pack] = values;
}

template <class P>
__global__ void sum_kernel(Routes routes,
                           const P* __restrict__ y,            // [rows, packs]
                           const float* __restrict__ weights,  // [T, k] or null
                           P* __restrict__ sums) {             // [T, packs], out
  constexpr int kTogether = 4;                                 // loads in flight
  if (thread_number() >= routes.tokens * routes.packs) return;
  const int64_t token = thread_number() / routes.packs, pack = thread_number() % routes.packs;
  const int64_t end = (token + 1) * routes.k;
  float totals[P::kSize] = {};
  for (int64_t start = token * routes.k; start < end; start += kTogether) {
    P values[kTogether] = {};
    float factors[kTogether] = {};
#pragma unroll
    for (int j = 0; j < kTogether; ++j) {
      const int64_t row = start + j < end ? routes.row_of(start + j) : -1;
      if (row >= 0) values[j] = y[row * routes.packs + pack];
      if (row >= 0) factors[j] = weights ? weights[start + j] : 1.f;
    }
#pragma unroll
    for (int j = 0; j < kTogether; ++j)
      for (int i = 0; i < P::kSize; ++i) totals[i] += factors[j] * values[j][i];
  }
  P sum;
  for (int i = 0; i < P::kSize; ++i) sum.set(i, totals[i]);
  sums[thread_number()] = sum;
}

template <class P>
__global__ void sum_backward_kernel(Routes routes, Team team,
                                    const P* __restrict__ grad,  // [T, packs]
                                    const P* __restrict__ y,     // [rows, packs]
                                    const float* weights,        // [T, k]
                                    const int64_t* choices,      // [rows]
                                    P* __restrict__ y_grad,      // [rows, packs], out
                                    float* weights_grad) {       // [T, k], out
  zero_unused_rows(routes, choices, y_grad);
  const int64_t choice = team.choice(), row = routes.row_of(choice);
  float product = 0;
  if (row >= 0) {
    const float weight = weights[choice];
    const P* const incoming = grad + choice / routes.k * routes.packs;
#pragma unroll 4
    for (int64_t pack = team.member(); pack < routes.packs; pack += team.size) {
      const P g = incoming[pack], values = y[row * routes.packs + pack];
      P scaled;
      for (int i = 0; i < P::kSize; ++i) {
        product += g[i] * values[i];
        scaled.set(i, g[i] * weight);
      }
      y_grad[row * routes.packs + pack] = scaled;
    }
  }
  product = team.sum(product);
  if (team.member() == 0 && choice < routes.tokens * routes.k) weights_grad[choice] = product;
}

}  // namespace

void gather_rows(In x, In slots, In choices, Out rows) {
  with_pack_type({x, rows}, [&](auto pack) {
    using P = decltype(pack);
    const Routes routes = routes_of<P>(slots, rows);
    launch(gather_kernel<P>, routes.and_row_blocks(routes.token_blocks()), 0, routes, x.as<P>(),
           choices.as<int64_t>(), rows.as<P>());
  });
}

void sum_choices(In y, In weights, In slots, Out sums) {
  with_pack_type({y, sums}, [&](auto pack) {
    using P = decltype(pack);
    const Routes routes = routes_of<P>(slots, y);
    launch(sum_kernel<P>, routes.token_blocks(), 0, routes, y.as<P>(), weights.as<float>(),
           sums.as<P>());
  });
}

void sum_choices_backward(In grad, In y, In weights, In slots, In choices, Out y_grad,
                          Out weights_grad) {
  with_pack_type({y, grad, y_grad}, [&](auto pack) {
    using P = decltype(pack);
    const Routes routes = routes_of<P>(slots, y);
    const Team team(routes);
    launch(sum_backward_kernel<P>, routes.and_row_blocks(team.blocks(routes)), Team::kSharedBytes,
           routes, team, grad.as<P>(), y.as<P>(), weights.as<float>(), choices.as<int64_t>(),
           y_grad.as<P>(), weights_grad.as<float>());
  });
}

}  // namespace fk::cuda
