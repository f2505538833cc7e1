// The gradients of x and the centroids, in one pass over x.
//
// A pair (t, e) adds factor[t, e] * (x[t] - centroids[e]) to the token's gradient, and takes it
// from the centroid's; laplace_l1 has the difference's sign there. A task is a part of the tokens
// and a chunk of the width. The parts follow from the shapes alone, and are added up in order.
#include "cpu/gate/kernels.h"
#include "cpu/gate/kinds.h"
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

template <Term kTerm>
FK_INLINE void add_pair(Vec factor, Vec x, Vec centroid, Vec& x_grad, Vec& centroid_grad) {
  const Vec difference = x - centroid;
  if (kTerm == Term::kProduct) {
    x_grad += factor * centroid;
    centroid_grad += factor * x;
  } else if (kTerm == Term::kAbsolute) {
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
template <Term kTerm, bool kSparse, bool kWantsX, bool kWantsCentroids>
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
            add_pair<kTerm>(factor[t], x[t][v], centroid, x_grad[t][v], centroid_grad);
          if (kWantsCentroids) store(sum, centroid_grad);
        }
      }
      for (int t = 0; t < kTokens && kWantsX; ++t)
        for (int v = 0; v < kVectors; ++v)
          store(at.x_grad + (first + t) * at.stride + i + v * kLanes, x_grad[t][v]);
    }
}

template <Term kTerm, bool kSparse>
auto pick_kernel(bool wants_x, bool wants_centroids) {
  if (!wants_centroids) return add_pairs<kTerm, kSparse, true, false>;
  return wants_x ? add_pairs<kTerm, kSparse, true, true> : add_pairs<kTerm, kSparse, false, true>;
}

template <bool kSparse>
auto pick_kernel(Term term, bool wants_x, bool wants_centroids) {
  switch (term) {
    case Term::kProduct:
      return pick_kernel<Term::kProduct, kSparse>(wants_x, wants_centroids);
    case Term::kSquare:
      return pick_kernel<Term::kSquare, kSparse>(wants_x, wants_centroids);
    case Term::kAbsolute:
      return pick_kernel<Term::kAbsolute, kSparse>(wants_x, wants_centroids);
  }
  unknown_kind();
}

// Turns the logits' gradient into the pairs' factors, in place, and returns them.
const Vec* to_factors(LogitGradient& gradient, In logits, const Kind& kind, float temperature,
                      int64_t first, int64_t count, Vec* scratch) {
  const bool sparse = gradient.sparse, reads = kind.factor_reads_logit;
  const int64_t pairs = sparse ? gradient.k : gradient.experts;
  Vec* const factors = sparse ? gradient.of_chosen.data() : gradient.of_expert.data();
  if (reads && !sparse) read_lanes(logits, first, count, scratch);
  const float inverse = 1 / temperature;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    Vec logit{};
    if (reads)
      logit = sparse ? gather_lanes(logits, first, count, gradient.expert[pair]) : scratch[pair];
    factors[pair] = kind.factor(factors[pair] * inverse, logit * temperature);
  }
  return factors;
}

// total[e] = the sum over parts of partials[part, e], for one router.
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
                   In logits_grad, const std::string& kind_name, double temperature, bool sigmoid,
                   bool renormalize, double scale, bool /* masked */, bool wants_x,
                   bool wants_centroids, bool, Out x_grad, Out centroids_grad) {
  const SavedChoice saved{weights,
                          indices,
                          logits,
                          noise,
                          weights_grad,
                          logits_grad,
                          {sigmoid, renormalize, float(scale)}};
  const Kind& kind = kind_named(kind_name);
  const int64_t routers = x.rank == 3 ? x.size[0] : 1, tokens = x.size[x.rank - 2];
  const int64_t width = x.size[x.rank - 1], experts = centroids.size[x.rank - 2];
  if (routers * width == 0) return;
  stay_on_one_thread_if_small(logits.numel() * (width + 64) + 4 * centroids.numel());

  const int64_t widest = std::clamp<int64_t>(8192 / experts, 256, 512);
  const int64_t chunk = round_up(ceil_div(width, ceil_div(width, widest)), kStrip * kLanes);
  const int64_t chunks = ceil_div(width, chunk), stride = chunk + kLanes;
  // About 32 tasks, of enough tokens to outweigh their centroids and few enough for a float32 sum.
  const int64_t share = std::min<int64_t>(4096, ceil_div(routers * tokens * chunks, 32));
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
  parallel_tasks(routers * parts * chunks, make_scratch, [&](int64_t task, Scratch& scratch) {
    const int64_t router = task / chunks / parts, part = task / chunks % parts;
    const auto piece = [&](const Slice& whole) {
      return whole.some_columns(task % chunks * chunk, chunk);
    };
    float *const rows = scratch.rows.data(), *const panel = rows + kLanes * stride;
    float *const panel_grad = panel + experts * stride, *const grads =
                                                            panel_grad + experts * stride;
    const Slice all_rows = piece(Slice::of_group(x, router));
    // Zeros under the padding, and as the sum so far.
    std::fill(all_rows.columns == chunk ? panel_grad : rows, grads, 0.f);
    read_block(piece(Slice::of_group(centroids, router)), panel, stride);

    LogitGradient& gradient = scratch.gradient;
    const int64_t end = std::min(tokens, (part + 1) * part_tokens);
    for (int64_t start = part * part_tokens; start < end; start += kLanes) {
      const int64_t first = router * tokens + start, count = std::min<int64_t>(kLanes, end - start);
      const auto clear_masked = [&](float* block, int64_t lanes) {
        for (int lane = 0; lane < lanes; ++lane)
          if (!gradient.real[lane]) std::fill_n(block + lane * stride, chunk, 0.f);
      };
      read_block(all_rows.some_rows(start, count), rows, stride);
      gradient.compute(first, count);
      clear_masked(rows, round_up(count, 4));
      const Vec* const factors =
          to_factors(gradient, logits, kind, temperature, first, count, scratch.logits.data());
      const auto kernel = gradient.sparse ? pick_kernel<true>(kind.term, wants_x, wants_centroids)
                                          : pick_kernel<false>(kind.term, wants_x, wants_centroids);
      kernel({rows, panel, grads, panel_grad, count, all_rows.columns, stride, factors,
              gradient.expert.data(), gradient.sparse ? gradient.k : experts});
      if (!wants_x) continue;
      clear_masked(grads, count);
      write_block(grads, stride, piece(Slice::of_group(x_grad, router)).some_rows(start, count));
    }

    if (!wants_centroids) return;
    const int64_t offset = (router * parts + part) * experts * width;
    write_block(panel_grad, stride,
                piece(parts == 1 ? Slice::of_group(centroids_grad, router)
                                 : Slice::dense(&partials[offset], experts, width)));
  });

  for (int64_t router = 0; router < routers && wants_centroids && parts > 1; ++router)
    add_parts(&partials[router * parts * experts * width], parts,
              Slice::of_group(centroids_grad, router));
}

}  // namespace fk::FK_ISA
