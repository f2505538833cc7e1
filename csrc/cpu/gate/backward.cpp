// The gradients of x and the centroids, in one pass over x.
//
// A pair (t, e) adds factor[t, e] * (x[t] - centroids[e]) to the token's gradient, and takes it
// from the centroid's; laplace_l1 has the difference's sign there. A task is a part of the tokens
// and a chunk of the width. The parts follow from the shapes alone, and are added up in order.
#include "cpu/gate/kernels.h"
#include "cpu/gate/select.h"

namespace fk::FK_ISA {
namespace {

// Columns are walked in strips of this many vectors, and scratch rows hold whole strips.
constexpr int kStrip = 4;

// kLanes tokens and all the centroids, one chunk wide. All four arrays share a row stride.
struct Operands {
  const float *x, *centroids;
  float *x_grad, *centroids_grad;
  int64_t tokens, width, stride;
  const Vec* factors;     // [pairs], a lane for each token
  const IntVec* experts;  // [pairs], if they are not simply all the experts
  int64_t pairs;
};

template <Gate kGate>
FK_INLINE void add_pair(Vec factor, Vec x, Vec centroid, Vec& x_grad, Vec& centroid_grad) {
  const Vec difference = x - centroid;
  if (kGate == kSoftmax) {
    x_grad += factor * centroid;
    centroid_grad += factor * x;
  } else if (kGate == kLaplaceL1) {
    const Vec signed_factor = (Vec)((UintVec)factor ^ ((UintVec)difference & 0x80000000u));
    const Vec term = difference == 0 ? Vec{} : signed_factor;
    x_grad += term;
    centroid_grad -= term;
  } else {
    x_grad += factor * difference;
    centroid_grad -= factor * difference;
  }
}

// Tokens that have the same experts share each load and store of a centroid's gradient.
template <Gate kGate, bool kSparse, bool kWantsX, bool kWantsCentroids>
void add_pairs(const Operands at) {
  constexpr int kTokens = kSparse ? 1 : kRegisters / 8, kVectors = kSparse ? kStrip : 2;
  for (int64_t i = 0; i < at.width; i += kVectors * kLanes)
    for (int64_t first = 0; first < at.tokens; first += kTokens) {
      Vec x[kTokens][kVectors], x_grad[kTokens][kVectors] = {};
      for (int t = 0; t < kTokens; ++t)
        for (int v = 0; v < kVectors; ++v)
          x[t][v] = load(at.x + (first + t) * at.stride + i + v * kLanes);
      for (int64_t pair = 0; pair < at.pairs; ++pair) {
        const int64_t start = (kSparse ? at.experts[pair][first] : pair) * at.stride + i;
        Vec factor[kTokens];
        for (int t = 0; t < kTokens; ++t) factor[t] = splat(at.factors[pair][first + t]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          float* const sum = at.centroids_grad + start + v * kLanes;
          const Vec centroid = load(at.centroids + start + v * kLanes);
          Vec centroid_grad = kWantsCentroids ? load(sum) : Vec{};
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t)
            add_pair<kGate>(factor[t], x[t][v], centroid, x_grad[t][v], centroid_grad);
          if (kWantsCentroids) store(sum, centroid_grad);
        }
      }
      for (int t = 0; t < kTokens && kWantsX; ++t)
        for (int v = 0; v < kVectors; ++v)
          store(at.x_grad + (first + t) * at.stride + i + v * kLanes, x_grad[t][v]);
    }
}

template <Gate kGate, bool kSparse>
auto pick_kernel(bool wants_x, bool wants_centroids) {
  if (!wants_centroids) return add_pairs<kGate, kSparse, true, false>;
  return wants_x ? add_pairs<kGate, kSparse, true, true> : add_pairs<kGate, kSparse, false, true>;
}

template <bool kSparse>
auto pick_kernel(Gate gate, bool wants_x, bool wants_centroids) {
  switch (gate) {
    case kLaplace:
    case kGaussian:
      return pick_kernel<kGaussian, kSparse>(wants_x, wants_centroids);
    case kLaplaceL1:
      return pick_kernel<kLaplaceL1, kSparse>(wants_x, wants_centroids);
    case kSoftmax:
      return pick_kernel<kSoftmax, kSparse>(wants_x, wants_centroids);
  }
  unknown_kind();
}

// Turns the logits' gradient into the pairs' factors, in place, and returns them.
const Vec* to_factors(LogitGradient& gradient, In logits, Gate gate, float temperature,
                      int64_t first, int64_t count, Vec* scratch) {
  const bool sparse = gradient.sparse;
  const int64_t pairs = sparse ? gradient.k : gradient.experts;
  Vec* const factors = sparse ? gradient.of_chosen.data() : gradient.of_expert.data();
  if (gate != kLaplace) {
    const float scale = (gate == kSoftmax ? 1 : gate == kGaussian ? -2 : -1) / temperature;
    for (int64_t pair = 0; pair < pairs; ++pair) factors[pair] *= scale;
    return factors;
  }
  if (!sparse) read_lanes(logits, first, count, scratch);
  const float* const rows = logits.as<float>() + first * gradient.experts;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    Vec logit = sparse ? Vec{} : scratch[pair];
    for (int lane = 0; lane < count && sparse; ++lane)
      logit[lane] = rows[lane * gradient.experts + gradient.expert[pair][lane]];
    factors[pair] = logit == 0 ? Vec{} : factors[pair] / temperature / (logit * temperature);
  }
  return factors;
}

// total[e] = the sum over parts of partials[part, e], for one group.
void add_parts(const float* partials, int64_t parts, const Slice& total) {
  constexpr int64_t kColumns = 256;
  const int64_t chunks = ceil_div(total.columns, kColumns);
  parallel_for(ceil_div(total.rows, kLanes) * chunks, parts * kColumns, [&](int64_t task) {
    const int64_t row = task / chunks * kLanes, column = task % chunks * kColumns;
    const Slice block = total.some_rows(row, kLanes).some_columns(column, kColumns);
    float sums[kLanes * kColumns];
    for (int64_t r = 0; r < block.rows; ++r)
      for_each_vector(block.columns, [&](int64_t i, int64_t n) {
        const float* const from = partials + (row + r) * total.columns + column + i;
        DoubleVec sum{};
        for (int64_t part = 0; part < parts; ++part)
          sum += to_doubles(load(from + part * total.rows * total.columns, n));
        store(sums + r * kColumns + i, to_floats(sum));
      });
    write_block(sums, kColumns, block);
  });
}

}  // namespace

void gate_backward(In x, In centroids, In weights, In indices, In logits, In noise, In weights_grad,
                   In logits_grad, int kind, double temperature, bool over_all, bool wants_x,
                   bool wants_centroids, bool, Out x_grad, Out centroids_grad) {
  const SavedChoice saved{weights, indices, logits, noise, weights_grad, logits_grad, over_all};
  const Gate gate = Gate(kind);
  const int64_t groups = x.rank == 3 ? x.size[0] : 1, tokens = x.size[x.rank - 2];
  const int64_t width = x.size[x.rank - 1], experts = centroids.size[x.rank - 2];
  if (groups * width == 0) return;
  stay_on_one_thread_if_small(logits.numel() * (width + 64) + 4 * centroids.numel());

  const int64_t widest = std::clamp<int64_t>(8192 / experts, 256, 512);
  const int64_t chunk = round_up(ceil_div(width, ceil_div(width, widest)), kStrip * kLanes);
  const int64_t chunks = ceil_div(width, chunk), stride = chunk + kLanes;
  // About 32 tasks, of enough tokens to outweigh their centroids and few enough for a float32 sum.
  const int64_t share = std::min<int64_t>(4096, ceil_div(groups * tokens * chunks, 32));
  const int64_t part_tokens = round_up(std::max({share, 2 * experts, int64_t{128}}), kLanes);
  const int64_t parts = std::max<int64_t>(1, ceil_div(tokens, part_tokens));
  const Buffer<float> partials(wants_centroids && parts > 1 ? parts * centroids.numel() : 0);

  struct Scratch {
    Buffer<float> rows;
    Buffer<Vec> logits;
    LogitGradient gradient;
  };
  const auto make_scratch = [&] {
    return Scratch{Buffer<float>(2 * (kLanes + experts) * stride), Buffer<Vec>(experts),
                   LogitGradient(saved)};
  };
  parallel_tasks(groups * parts * chunks, make_scratch, [&](int64_t task, Scratch& scratch) {
    const int64_t group = task / chunks / parts, part = task / chunks % parts;
    const auto piece = [&](const Slice& whole) {
      return whole.some_columns(task % chunks * chunk, chunk);
    };
    float *const rows = scratch.rows.data(), *const panel = rows + kLanes * stride;
    float *const panel_grad = panel + experts * stride, *const grads =
                                                            panel_grad + experts * stride;
    const Slice all_rows = piece(Slice::of_group(x, group));
    // Zeros under the padding, and as the sum so far.
    std::fill(all_rows.columns == chunk ? panel_grad : rows, grads, 0.f);
    read_block(piece(Slice::of_group(centroids, group)), panel, stride);

    LogitGradient& gradient = scratch.gradient;
    const int64_t end = std::min(tokens, (part + 1) * part_tokens);
    for (int64_t start = part * part_tokens; start < end; start += kLanes) {
      const int64_t first = group * tokens + start, count = std::min<int64_t>(kLanes, end - start);
      const auto clear_masked = [&](float* block, int64_t lanes) {
        for (int lane = 0; lane < lanes; ++lane)
          if (!gradient.real[lane]) std::fill_n(block + lane * stride, chunk, 0.f);
      };
      read_block(all_rows.some_rows(start, count), rows, stride);
      gradient.compute(first, count);
      clear_masked(rows, round_up(count, 4));
      const Vec* const factors =
          to_factors(gradient, logits, gate, temperature, first, count, scratch.logits.data());
      const auto kernel = gradient.sparse ? pick_kernel<true>(gate, wants_x, wants_centroids)
                                          : pick_kernel<false>(gate, wants_x, wants_centroids);
      kernel({rows, panel, grads, panel_grad, count, all_rows.columns, stride, factors,
              gradient.expert.data(), gradient.sparse ? gradient.k : experts});
      if (!wants_x) continue;
      clear_masked(grads, count);
      write_block(grads, stride, piece(Slice::of_group(x_grad, group)).some_rows(start, count));
    }

    if (!wants_centroids) return;
    const int64_t offset = (group * parts + part) * experts * width;
    write_block(panel_grad, stride,
                piece(parts == 1 ? Slice::of_group(centroids_grad, group)
                                 : Slice::dense(&partials[offset], experts, width)));
  });

  for (int64_t group = 0; group < groups && wants_centroids && parts > 1; ++group)
    add_parts(&partials[group * parts * experts * width], parts,
              Slice::of_group(centroids_grad, group));
}

}  // namespace fk::FK_ISA
