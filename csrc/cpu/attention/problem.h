// One attention call: its sizes, and how its queries are cut into tiles and its work into tasks.
#pragma once

#include "cpu/attention/rows.h"
#include "cpu/dropout.h"
#include "cpu/outer_products.h"

namespace fk::FK_ISA::attention {

// A tile is up to this many vectors of one head's queries, with a query in each lane.
constexpr int kQueryVectors = 4;

// The least sum of weights, measured from all channels' peak, at which a channel keeps its digits.
constexpr float kFaintest = 0x1p-44f;

struct Problem {
  In query, key, value, mask;
  const Dropout dropout;
  const float scale;
  const bool mean;  // a channel with no observation gives the mean of its values

  const int64_t batch = value.size[0], keys = value.size[1], channels = value.size[2];
  const int64_t heads = query.size[1], queries = query.size[2], head_dim = query.size[3];
  const int64_t tiles = ceil_div(queries, kQueryVectors* kLanes);  // of each head
  const int64_t tile_width = padded(ceil_div(queries, std::max<int64_t>(tiles, 1)));

  bool has_channel_mask() const { return mask.size[2] > 1; }
  Slice values_of(int64_t sample) const { return Slice::of(value, sample * value.stride[0], 1); }

  // [Lq or Lk, d] of a query or key, which the batch may share.
  static Slice head_of(In tensor, int64_t sample, int64_t head) {
    const int64_t own = tensor.size[0] == 1 ? 0 : sample;
    return Slice::of(tensor, own * tensor.stride[0] + head * tensor.stride[1], 2);
  }

  Slice tile_of(const Slice& all_queries, int64_t tile) const {
    return all_queries.some_rows(tile * tile_width, tile_width);
  }

  // A tile's rows of the output, or of its gradient.
  Slice output_tile(In tensor, int64_t sample, int64_t head, int64_t tile) const {
    return tile_of(Slice::of(tensor, sample * tensor.stride[0] + head * tensor.stride[2], 1), tile);
  }
};

// Part `index` of `parts` even parts of [0, count).
struct Range {
  Range(int64_t count, int64_t parts, int64_t index)
      : index(index), first(count * index / parts), end(count * (index + 1) / parts) {}
  int64_t count() const { return end - first; }
  const int64_t index, first, end;
};

struct Task {
  Range samples, heads, tiles;
};

// The split follows from shapes alone, so that no sum depends on the number of threads.
class Split {
 public:
  // Samples go into at most `most_groups` groups. Only a small batch is cut further, along its
  // heads and then its tiles, into at most `most_cuts` parts.
  Split(const Problem& p, int64_t most_groups, int64_t most_cuts) : p_(p) {
    constexpr double kWorthATask = 1 << 18;
    constexpr int64_t kEnoughTasks = 16;
    const double work = double(p.batch) * p.heads * p.tiles * p.tile_width * (p.keys + 8) *
                        (p.head_dim + p.channels + 16);
    const int64_t worthwhile = std::clamp(work / kWorthATask, 1., 1e9);
    groups = std::min({p.batch, most_groups, worthwhile});
    const int64_t cuts = std::min(most_cuts, std::min(worthwhile, kEnoughTasks) / groups);
    head_parts = std::clamp<int64_t>(cuts, 1, p.heads);
    tile_parts = std::clamp<int64_t>(cuts / head_parts, 1, p.tiles);
  }

  int64_t cuts() const { return head_parts * tile_parts; }
  int64_t tasks() const { return groups * cuts(); }

  Task task(int64_t i) const {
    return {{p_.batch, groups, i / cuts()},
            {p_.heads, head_parts, i / tile_parts % head_parts},
            {p_.tiles, tile_parts, i % tile_parts}};
  }

  int64_t groups, head_parts, tile_parts;

 private:
  const Problem& p_;
};

}  // namespace fk::FK_ISA::attention
