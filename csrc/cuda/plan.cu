// The routing plan: a stable counting sort of choices by expert, with a capacity.
//
// Each block takes a segment of the queue. It learns how many entries ask for each expert, in all
// and before its segment, and then ranks its own. A short queue takes one launch and a long one
// two; rerouting adds two for each round, and one to turn the ranks into rows.
#undef NDEBUG  // a bad index must trip an assertion in every build
#include <cassert>

#include "cuda/launch.cuh"

namespace fk::cuda {
namespace {

constexpr int kPerThread = 8, kChunk = kThreads * kPerThread;
constexpr int64_t kShortQueue = 8 * kChunk;  // every block can afford to count all of it

struct Plan {
  int64_t* slots;     // [T, k]
  int64_t* assigned;  // [T, k]
  int64_t* counts;    // [E]
  int64_t* offsets;   // [E + 1]
  int64_t* choices;   // [rows]
  int64_t capacity, rows;
  int experts;
  bool padded;
};

// The entry at `place`, with expert -1 from `end` on and for an index out of range.
__device__ Queue::Entry checked_entry(const Queue& queue, int64_t place, int64_t end, int experts) {
  if (place >= end) return {-1, -1};
  const Queue::Entry entry = queue.at(place);
  return {entry.choice, within(entry.expert, experts) ? entry.expert : -1};
}

// Calls add(place, expert) for each entry in [first, end) that asks for one.
template <class Add>
__device__ void tally(const Queue& queue, int64_t first, int64_t end, int experts, Add add) {
  for (int64_t start = first + threadIdx.x; start < end; start += kChunk) {
    int expert[kPerThread];  // loaded together, so that their latencies overlap
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      expert[i] = checked_entry(queue, start + i * kThreads, end, experts).expert;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i)
      if (expert[i] >= 0) add(start + i * kThreads, expert[i]);
  }
}

// Row b of the histograms counts block b's entries. One more row keeps the counts of earlier
// rounds, which rank_kernel overwrites while other blocks still need them.
__global__ void count_kernel(Queue queue, Plan plan, int64_t segment,
                             int32_t* histograms) {  // [blocks + 1, E], out
  int32_t* const asked = shared_memory;
  for (int e = threadIdx.x; e < plan.experts; e += kThreads) asked[e] = 0;
  __syncthreads();
  const int64_t first = blockIdx.x * segment, end = min(first + segment, queue.length());
  tally(queue, first, end, plan.experts, [&](int64_t, int e) { atomicAdd(&asked[e], 1); });
  __syncthreads();
  for (int e = threadIdx.x; e < plan.experts; e += kThreads) {
    histograms[blockIdx.x * plan.experts + e] = asked[e];
    if (blockIdx.x == 0)
      histograms[gridDim.x * plan.experts + e] = queue.this_round < 0 ? 0 : plan.counts[e];
  }
}

// From the final counts in `sizes` [E + 1], writes the offsets and marks the unused rows. For
// packed rows, `sizes` holds the offsets afterwards.
__device__ void lay_out(const Plan& plan, int32_t* sizes) {
  if (!plan.padded && threadIdx.x < 32) {
    int carry = 0;
    for (int start = 0; start < plan.experts; start += 32) {
      const int e = start + threadIdx.x, own = e < plan.experts ? sizes[e] : 0;
      int through = own;
      for (int step = 1; step < 32; step *= 2) {
        const int lower = __shfl_up_sync(kAllLanes, through, step);
        if (int(threadIdx.x) >= step) through += lower;
      }
      if (e < plan.experts) sizes[e] = carry + through - own;
      carry += __shfl_sync(kAllLanes, through, 31);
    }
    if (threadIdx.x == 0) sizes[plan.experts] = carry;
  }
  __syncthreads();
  for (int64_t e = thread_number(); e <= plan.experts; e += thread_total())
    plan.offsets[e] = plan.padded ? e * plan.capacity : sizes[e];
  const int64_t first = plan.padded ? 0 : sizes[plan.experts];
  for (int64_t row = first + thread_number(); row < plan.rows; row += thread_total())
    if (!plan.padded || row % plan.capacity >= sizes[row / plan.capacity]) plan.choices[row] = -1;
}

__device__ void give_row(const Plan& plan, const int32_t* sizes, int64_t choice, int64_t expert,
                         int64_t rank) {
  const int64_t row = (plan.padded ? expert * plan.capacity : sizes[expert]) + rank;
  plan.slots[choice] = row;
  plan.choices[row] = choice;
}

int64_t rank_shared_bytes(int64_t experts) { return 4 * (2 * experts + 1) + 2 * kWarps * experts; }

// Admits one round of the queue. With rounds to come, `slots` holds ranks until place_kernel.
// Without histograms, each block counts the whole queue itself.
__global__ void rank_kernel(Queue queue, Plan plan, int64_t segment,
                            const int32_t* histograms) {  // [blocks + 1, E] or null
  const int experts = plan.experts, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  int32_t* const ahead = shared_memory;    // [E] entries before the chunk in hand
  int32_t* const sizes = ahead + experts;  // [E + 1]
  uint16_t* const queued = reinterpret_cast<uint16_t*>(sizes + experts + 1);  // [kWarps, E]
  const int64_t first = blockIdx.x * segment, end = min(first + segment, queue.length());

  for (int e = threadIdx.x; e < experts; e += kThreads) ahead[e] = sizes[e] = 0;
  __syncthreads();
  if (histograms) {
    for (int i = threadIdx.x; i < int(gridDim.x + 1) * experts; i += kThreads) {
      const unsigned block = i / experts;
      atomicAdd(&(block < blockIdx.x || block == gridDim.x ? ahead : sizes)[i % experts],
                histograms[i]);
    }
  } else {
    tally(queue, 0, queue.length(), experts,
          [&](int64_t place, int e) { atomicAdd(&(place < first ? ahead : sizes)[e], 1); });
  }
  __syncthreads();
  for (int e = threadIdx.x; e < experts; e += kThreads) {
    sizes[e] = min(int64_t(sizes[e]) + ahead[e], plan.capacity);
    if (blockIdx.x == 0) plan.counts[e] = sizes[e];
  }
  __syncthreads();
  if (queue.rounds == 0) lay_out(plan, sizes);

  for (int64_t chunk = first; chunk < end; chunk += kChunk) {
    for (int i = threadIdx.x; i < kWarps * experts; i += kThreads) queued[i] = 0;
    __syncthreads();

    // Each warp ranks its own consecutive run of the chunk.
    int choice[kPerThread], expert[kPerThread], rank[kPerThread];
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t place = chunk + (warp * kPerThread + i) * 32 + lane;
      const Queue::Entry entry = checked_entry(queue, place, end, experts);
      choice[i] = entry.choice, expert[i] = entry.expert;
    }
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const unsigned same = __match_any_sync(kAllLanes, expert[i]);
      const int lanes_before = __popc(same & ((1u << lane) - 1));
      rank[i] = expert[i] < 0 ? 0 : queued[warp * experts + expert[i]] + lanes_before;
      __syncwarp();
      if (expert[i] >= 0 && lanes_before == 0) queued[warp * experts + expert[i]] += __popc(same);
      __syncwarp();
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (choice[i] < 0) continue;
      if (expert[i] >= 0) {
        rank[i] += ahead[expert[i]];
        for (int w = 0; w < warp; ++w) rank[i] += queued[w * experts + expert[i]];
      }
      if (expert[i] >= 0 && rank[i] < plan.capacity) {
        plan.assigned[choice[i]] = expert[i];
        if (queue.rounds == 0)
          give_row(plan, sizes, choice[i], expert[i], rank[i]);
        else
          plan.slots[choice[i]] = rank[i];
      } else if (queue.this_round < 0) {
        assert(within(queue.indices[choice[i]] + 1, experts + 1) &&
               "indices must be -1 or an expert below num_experts");
        plan.assigned[choice[i]] = plan.slots[choice[i]] = -1;
      }
    }
    __syncthreads();
    for (int e = threadIdx.x; e < experts; e += kThreads)
      for (int w = 0; w < kWarps; ++w) ahead[e] += queued[w * experts + e];
    __syncthreads();
  }
}

// After the last round, turns each choice's rank into its row.
__global__ void place_kernel(Queue queue, Plan plan) {
  int32_t* const sizes = shared_memory;  // [E + 1]
  for (int e = threadIdx.x; e < plan.experts; e += kThreads) sizes[e] = plan.counts[e];
  __syncthreads();
  lay_out(plan, sizes);
  for (int64_t choice = thread_number(); choice < queue.tokens * queue.k; choice += thread_total())
    if (plan.assigned[choice] >= 0)
      give_row(plan, sizes, choice, plan.assigned[choice], plan.slots[choice]);
  for (int64_t i = thread_number(); i < queue.tokens * queue.rounds; i += thread_total())
    assert(within(queue.fallback[i] + 1, plan.experts + 1) &&
           "fallback must be -1 or an expert below num_experts");
}

int64_t blocks_for(int64_t length) {
  return std::clamp<int64_t>(ceil_div(length, kChunk), 1, kMaxPlanBlocks);
}

}  // namespace

void plan_routes(In indices, In order, In fallback, int64_t experts, int64_t capacity, int64_t rows,
                 bool padded, Out slots, Out assigned, Out counts, Out offsets, Out choices,
                 Out histograms) {
  const Plan plan{slots.as<int64_t>(),
                  assigned.as<int64_t>(),
                  counts.as<int64_t>(),
                  offsets.as<int64_t>(),
                  choices.as<int64_t>(),
                  capacity,
                  rows,
                  int(experts),
                  padded};
  Queue queue = first_round(indices, order, fallback, assigned);
  for (; queue.this_round < queue.rounds; ++queue.this_round) {
    const int64_t blocks = blocks_for(queue.length());
    const int64_t segment = round_up(ceil_div(queue.length(), blocks), kChunk);
    // In later rounds a block cannot count the others' entries, which change as they are admitted.
    const bool counted_apart = queue.this_round >= 0 || queue.length() > kShortQueue;
    int32_t* const counted = counted_apart ? histograms.as<int32_t>() : nullptr;
    if (counted_apart) launch(count_kernel, blocks, 4 * experts, queue, plan, segment, counted);
    launch(rank_kernel, blocks, rank_shared_bytes(experts), queue, plan, segment, counted);
  }
  if (queue.rounds > 0) launch(place_kernel, blocks_for(rows), 4 * (experts + 1), queue, plan);
}

}  // namespace fk::cuda
