// Logits from direct differences, which lose no digits however far the origin is.
//
// A pair's terms are added in one fixed order: by lane within a chunk of the width, then across
// lanes, then across chunks in float64. So its bits depend neither on the batch nor on the threads.
#include "cpu/gate/kernels.h"
#include "cpu/gate/kinds.h"
#include "cpu/gate/select.h"
#include "cpu/shuffles.h"

namespace fk::FK_ISA {
namespace {

// A block of tokens and a panel of experts, one chunk wide, fit the L2 cache together.
constexpr int64_t kBlock = 64, kPanel = 64, kChunk = 1024;
constexpr int kTileTokens = kLanes / 4;

// float32 rows of whole vectors.
struct Rows {
  const float* data;
  int64_t count, stride;
};

Rows rows_of(const Slice& matrix, float* scratch) {
  if (matrix.dtype == DType::kFloat32 && matrix.column_stride == 1 && matrix.columns % kLanes == 0)
    return {reinterpret_cast<float*>(matrix.data), matrix.rows, matrix.row_stride};
  const int64_t stride = round_up(matrix.columns, kLanes) + kLanes;  // not a power of two
  read_block(matrix, scratch, stride);
  return {scratch, matrix.rows, stride};
}

template <Term kTerm>
FK_INLINE Vec add_term(Vec sum, Vec x, Vec centroid) {
  if (kTerm == Term::kProduct) return sum + x * centroid;
  const Vec difference = x - centroid;
  return kTerm == Term::kAbsolute ? sum + abs(difference) : sum + difference * difference;
}

// sums[e * stride + t] for kTokens tokens from x on, with kLanes pairs in registers at a time.
template <Term kTerm, int kTokens>
void sum_tiles(const float* x, int64_t x_stride, const Rows centroids, int64_t width, float* sums,
               int64_t stride) {
  constexpr int kExperts = kLanes / kTokens;
  for (int64_t first = 0; first < centroids.count; first += kExperts) {
    const float* centroid[kExperts];
    for (int e = 0; e < kExperts; ++e)
      centroid[e] = centroids.data + std::min(first + e, centroids.count - 1) * centroids.stride;
    Vec pairs[kLanes] = {};
    int64_t i = 0;
    do {
#pragma GCC unroll 16
      for (int pair = 0; pair < kLanes; ++pair)
        pairs[pair] = add_term<kTerm>(pairs[pair], load(x + pair % kTokens * x_stride + i),
                                      load(centroid[pair / kTokens] + i));
    } while ((i += kLanes) < width);
    float totals[kLanes];
    store(totals, reduce_sums(pairs));
    for (int e = 0; e < kExperts && first + e < centroids.count; ++e)
      std::memcpy(sums + (first + e) * stride, totals + e * kTokens, sizeof(float) * kTokens);
  }
}

template <Term kTerm>
void sum_pairs(const Rows& x, const Rows& centroids, int64_t width, float* sums, int64_t stride) {
  // The lanes past the last token are read along with the others.
  for (int64_t e = 0; e < centroids.count && x.count % kLanes; ++e)
    store(sums + e * stride + x.count / kLanes * kLanes, Vec{});
  int64_t t = 0;
  for (; t + kTileTokens <= x.count; t += kTileTokens)
    sum_tiles<kTerm, kTileTokens>(x.data + t * x.stride, x.stride, centroids, width, sums + t,
                                  stride);
  for (; t < x.count; ++t)
    sum_tiles<kTerm, 1>(x.data + t * x.stride, x.stride, centroids, width, sums + t, stride);
}

auto pick_sum(Term term) {
  switch (term) {
    case Term::kProduct:
      return sum_pairs<Term::kProduct>;
    case Term::kSquare:
      return sum_pairs<Term::kSquare>;
    case Term::kAbsolute:
      return sum_pairs<Term::kAbsolute>;
  }
  unknown_kind();
}

// The work on one block of tokens. Its sums are [chunks, experts, stride].
struct Blocks {
  struct Scratch {
    Buffer<float> x, centroids;
  };

  In x, centroids;
  const Kind& kind;
  const float temperature;
  const int64_t tokens = x.size[x.rank - 2], width = x.size[x.rank - 1];
  const int64_t experts = centroids.size[x.rank - 2], per_router = ceil_div(tokens, kBlock);
  const int64_t count = (x.rank == 3 ? x.size[0] : 1) * per_router;
  const int64_t chunks = ceil_div(width, kChunk), panels = ceil_div(experts, kPanel);
  const int64_t stride = std::min(kBlock, round_up(tokens, kLanes));
  const int64_t sums_size = chunks * experts * stride;

  Scratch make_scratch() const {
    const int64_t row = std::min(kChunk, round_up(width, kLanes)) + kLanes;
    return {Buffer<float>(std::min(tokens, kBlock) * row),
            Buffer<float>(std::min(experts, kPanel) * row)};
  }

  void sum(int64_t block, int64_t chunk, int64_t first_panel, int64_t end_panel, float* sums,
           const Scratch& scratch) const {
    const auto sum_of_kind = pick_sum(kind.term);
    const int64_t router = block / per_router;
    const Slice part = Slice::of_group(x, router).some_columns(chunk * kChunk, kChunk);
    const Slice all = Slice::of_group(centroids, router).some_columns(chunk * kChunk, kChunk);
    const Rows rows =
        rows_of(part.some_rows(block % per_router * kBlock, kBlock), scratch.x.data());
    for (int64_t e = first_panel * kPanel; e < end_panel * kPanel; e += kPanel)
      sum_of_kind(rows, rows_of(all.some_rows(e, kPanel), scratch.centroids.data()), part.columns,
                  sums + (chunk * experts + e) * stride, stride);
  }

  void select(int64_t block, const float* sums, Selector& selector) const {
    const int64_t start = block % per_router * kBlock, size = std::min(kBlock, tokens - start);
    for (int64_t t = 0; t < size; t += kLanes) {
      for (int64_t e = 0; e < experts; ++e) {
        const Vec logit = kind.logit(add_chunks(sums + e * stride + t));
        selector.logits[e] = temperature == 1 ? logit : logit / temperature;
      }
      selector.select(block / per_router * tokens + start + t, std::min<int64_t>(kLanes, size - t));
    }
  }

  Vec add_chunks(const float* first) const {
    if (chunks == 1) return load(first);
    DoubleVec total{};
    for (int64_t chunk = 0; chunk < chunks; ++chunk)
      total += to_doubles(load(first + chunk * experts * stride));
    return to_floats(total);
  }
};

}  // namespace

void gate_forward(In x, In centroids, In noise, In token_mask, In selection_bias,
                  const std::string& kind, double temperature, int64_t k, bool sigmoid,
                  bool renormalize, double scale, int64_t expert_groups, int64_t top_groups,
                  Out weights, Out indices, Out logits) {
  const Blocks blocks{x, centroids, kind_named(kind), float(temperature)};
  const Rule rule{k, {sigmoid, renormalize, float(scale)}, expert_groups, top_groups};
  const auto make_selector = [&] {
    return Selector(noise, token_mask, selection_bias, rule, weights, indices, logits);
  };
  stay_on_one_thread_if_small(logits.numel() * (blocks.width + 64) + centroids.numel());

  if (blocks.count >= 4 * thread_count || blocks.chunks * blocks.panels <= 1) {
    struct Scratch {
      Blocks::Scratch rows;
      Buffer<float> sums;
      Selector selector;
    };
    const auto make_scratch = [&] {
      return Scratch{blocks.make_scratch(), Buffer<float>(blocks.sums_size), make_selector()};
    };
    parallel_tasks(blocks.count, make_scratch, [&](int64_t block, Scratch& scratch) {
      for (int64_t chunk = 0; chunk < blocks.chunks; ++chunk)
        blocks.sum(block, chunk, 0, blocks.panels, scratch.sums.data(), scratch.rows);
      blocks.select(block, scratch.sums.data(), scratch.selector);
    });
    return;
  }

  // Too few tokens to go round: the threads share out the width and the experts too.
  const Buffer<float> sums(blocks.count * blocks.sums_size);
  const int64_t pieces = blocks.chunks * blocks.panels;
  parallel_tasks(
      blocks.count * pieces, [&] { return blocks.make_scratch(); },
      [&](int64_t task, const Blocks::Scratch& scratch) {
        const int64_t block = task / pieces, panel = task % blocks.panels;
        blocks.sum(block, task % pieces / blocks.panels, panel, panel + 1,
                   &sums[block * blocks.sums_size], scratch);
      });
  parallel_tasks(blocks.count, make_selector, [&](int64_t block, Selector& selector) {
    blocks.select(block, &sums[block * blocks.sums_size], selector);
  });
}

}  // namespace fk::FK_ISA
