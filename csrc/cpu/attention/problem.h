// One attention call: its sizes, and how its queries are cut into tiles and its work into tasks.
//
// The words of this folder:
//   cell         one key in one channel. The mask says which cells are observed.
//   live         a key that some channel observes. An empty channel is observed by no key.
//   slot         a live key's place among the live keys: Sample::live maps slots to keys.
//   tile         up to 4 vectors of one head's queries. Its weights are [slots, tile_width].
//   row maximum  a query's highest score. A weight is exp(score - row maximum).
//   numerator    a channel's sum of weight * value, over its observed cells.
//   denominator  its sum of weights. The output is their ratio, the channel's average.
//   underflow    a denominator vanishes. That channel is redone against its own maximum.
//   block, run   consecutive slots whose weights fit the cache, and one channel's cells in them.
//   task, team   some samples, heads and tiles, and the threads (usually one) that work on them.
#pragma once

#include "cpu/attention/rows.h"
#include "cpu/dropout.h"
#include "cpu/product.h"

namespace fk::FK_ISA::attention {

// A tile is up to this many vectors of one head's queries, with a query in each lane.
constexpr int kQueryVectors = 4;

// So many of a tile's weights stay in the cache while all their cells are visited.
constexpr int64_t kBlockWeights = 1 << 14;

// A channel with a smaller denominator has lost digits, and counts as underflowing.
constexpr float kLeastDenominator = 0x1p-44f;

struct Problem {
  In query, key, value, mask;
  const Dropout dropout;
  const float scale;
  const bool mean;  // a channel with no observation gives the mean of its values

  const int64_t batch = value.size[0], keys = value.size[1], channels = value.size[2];
  const int64_t heads = query.size[1], queries = query.size[2], head_dim = query.size[3];
  const int64_t tiles = ceil_div(queries, kQueryVectors* kLanes);  // of each head
  const int64_t tile_width = padded(ceil_div(queries, std::max<int64_t>(tiles, 1)));
  Team team{};  // of each task

  // About the multiplications that one tile takes.
  double tile_work() const { return double(tile_width) * (keys + 8) * (head_dim + channels + 16); }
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
    const double work = p.tile_work() * p.batch * p.heads * p.tiles;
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

// Runs each task on a Worker<vectors of a tile>(problem, arguments...). If the tasks would leave
// half of the threads idle, they take turns instead, with all threads as their team.
template <template <int> class Worker, class... Arguments>
void run_tasks(Problem& p, const Split& split, const Arguments&... arguments) {
  constexpr double kWorthAThread = 1 << 21;
  const int64_t tasks = split.tasks();
  const int64_t blocks = p.keys * p.tile_width / kBlockWeights;
  const int64_t busy =
      std::min({double(thread_count), double(blocks), p.tile_work() / kWorthAThread});
  p.team.size = busy >= 2 * tasks ? busy : 1;
  const int64_t turns = p.team.size > 1 ? tasks : 1;
  with_constant<kQueryVectors>(p.tile_width / kLanes, [&](auto vectors) {
    parallel_tasks(
        tasks / turns, [&] { return Worker<decltype(vectors)::value>(p, arguments...); },
        [&](int64_t first, auto& worker) {
          for (int64_t turn = 0; turn < turns; ++turn) worker.run(split.task(first + turn));
        });
  });
}

}  // namespace fk::FK_ISA::attention
