// The routing plan: a stable counting sort of choices by expert, with a capacity.
#include <string>

#include "cpu/parallel.h"
#include "cpu/routing/kernels.h"

namespace fk::FK_ISA {
namespace {

constexpr int64_t kShortestSegment = 8192;

void check_experts(const char* name, In tensor, int64_t experts) {
  const int64_t *first = tensor.as<int64_t>(), *end = first + tensor.numel();
  const int64_t* bad = std::find_if(first, end, [&](int64_t e) { return e < -1 || e >= experts; });
  if (bad == end) return;
  throw std::invalid_argument(std::string(name) + " must be -1 or an expert below num_experts = " +
                              std::to_string(experts) + ", got " + std::to_string(*bad));
}

// Gives the entries that find a place their expert and their rank there, and updates the counts.
void admit(const Queue& queue, int64_t experts, int64_t capacity, int64_t* ranks, int64_t* assigned,
           int64_t* counts, int32_t* histograms) {
  const int64_t length = queue.length();
  const int64_t segment = std::max(kShortestSegment, ceil_div(length, kMaxPlanBlocks));
  const int64_t blocks = ceil_div(length, segment);
  // The counters are a private copy, since neighbouring histograms share cache lines.
  const auto walk = [&](auto&& visit) {
    parallel_tasks(
        blocks, [&] { return Buffer<int32_t>(experts); },
        [&](int64_t block, Buffer<int32_t>& counters) {
          std::copy_n(histograms + block * experts, experts, counters.data());
          const int64_t end = std::min(length, (block + 1) * segment);
          for (int64_t place = block * segment; place < end; ++place) {
            const Queue::Entry entry = queue.at(place);
            if (entry.expert >= 0) visit(entry, counters[entry.expert]++);
          }
          std::copy_n(counters.data(), experts, histograms + block * experts);
        });
  };

  std::fill_n(histograms, blocks * experts, 0);
  walk([](Queue::Entry, int64_t) {});
  for (int64_t e = 0; e < experts; ++e) {
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t own = histograms[block * experts + e];
      histograms[block * experts + e] = counts[e];
      counts[e] = std::min(capacity, counts[e] + own);
    }
  }
  walk([&](Queue::Entry entry, int64_t rank) {
    if (rank >= capacity) return;
    ranks[entry.choice] = rank;
    assigned[entry.choice] = entry.expert;
  });
}

}  // namespace

void plan_routes(In indices, In order, In fallback, int64_t experts, int64_t capacity, int64_t rows,
                 bool padded, Out slots_out, Out assigned_out, Out counts_out, Out offsets_out,
                 Out choices_out, Out histograms) {
  check_experts("indices", indices, experts);
  check_experts("fallback", fallback, experts);
  int64_t *slots = slots_out.as<int64_t>(), *assigned = assigned_out.as<int64_t>();
  int64_t *counts = counts_out.as<int64_t>(), *offsets = offsets_out.as<int64_t>();
  int64_t* choices = choices_out.as<int64_t>();

  std::fill_n(assigned, indices.numel(), -1);
  std::fill_n(counts, experts, 0);
  Queue queue = first_round(indices, order, fallback, assigned_out);
  for (; queue.this_round < queue.rounds; ++queue.this_round)
    admit(queue, experts, capacity, slots, assigned, counts, histograms.as<int32_t>());

  offsets[0] = 0;
  for (int64_t e = 0; e < experts; ++e) {
    offsets[e + 1] = offsets[e] + (padded ? capacity : counts[e]);
    std::fill(choices + offsets[e] + counts[e], choices + offsets[e + 1], -1);
  }
  std::fill(choices + offsets[experts], choices + rows, -1);
  parallel_for(indices.numel(), 2, [&](int64_t choice) {
    slots[choice] = assigned[choice] < 0 ? -1 : offsets[assigned[choice]] + slots[choice];
    if (slots[choice] >= 0) choices[slots[choice]] = choice;
  });
}

}  // namespace fk::FK_ISA
