#include "cpu/experts/token_chunks.h"

#include <numeric>
#include <utility>

#include "routing.h"

namespace fk::FK_ISA::experts {
namespace {

// A chunk must fill all its segments, and repay reading every weight and adding to its gradient.
int64_t tokens_in_chunk(int64_t tokens, int64_t rows, int64_t experts, int64_t shortest_segment) {
  const int64_t fewest_rows =
      std::max(kSegmentsWanted * std::max(shortest_segment, kTallBlock), 2 * kTallBlock * experts);
  return ceil_div(tokens, std::max<int64_t>(rows / fewest_rows, 1));
}

}  // namespace

Plan::Plan(In slots, In counts, In offsets, In choices)
    : slots(slots), counts(counts), offsets(offsets), choices(choices) {
  if (choices.dtype != DType::kInt64 || slots.dtype != DType::kInt64)
    throw std::invalid_argument("plan must have int64 slots and choices");
}

int64_t Plan::choice_in(int64_t row) const {
  const int64_t choice = choices.as<int64_t>()[row];
  if (!within(choice, slots.size[0] * slots.size[1]))
    throw std::invalid_argument("plan must have a choice in every row that an expert owns");
  return choice;
}

Output TokenChunk::part_of(In by_token) const {
  Output part{by_token};
  if (part.size[0] == 0) return part;
  part.data = matrix_of(by_token).rows_in(tokens).data;
  part.size[0] = tokens.count;
  return part;
}

TokenChunks::TokenChunks(const Plan& plan, int64_t shortest_segment)
    : whole_(plan.counts, plan.offsets, plan.rows(), kTallBlock),
      plan_(plan),
      chunk_tokens_(tokens_in_chunk(tokens_, whole_.used_rows, experts_, shortest_segment)) {
  if (count_ > 1) {
    sort_rows();
    return;
  }
  // The sum of a token's choices follows the slots, which must lead only to rows that get written.
  const int64_t *const slots = plan.slots.as<int64_t>(), rows = plan.rows();
  int64_t unpaired = std::count_if(slots, slots + tokens_ * k_,
                                   [rows](int64_t slot) { return within(slot, rows); });
  for (const Block& block : whole_.blocks)
    for (int64_t row = block.rows.first; row < block.rows.end(); ++row)
      unpaired -= slots[plan.choice_in(row)] == row;
  if (unpaired != 0) throw std::invalid_argument("plan must pair each slot with an expert's row");
}

// A stable counting sort by chunk, which leaves each chunk's rows in the order of their experts.
// Routing each chunk afresh with plan_routes would cost narrow layers a tenth of their time.
void TokenChunks::sort_rows() {
  const int64_t chunks = count_, length = chunk_choices_;
  for (auto* array : {&slots_, &choices_, &whole_rows_}) *array = Buffer<int64_t>(chunks * length);
  for (auto* array : {&counts_, &offsets_}) *array = Buffer<int64_t>(chunks * experts_);
  const std::vector<Segment> segments = whole_.segments(0);
  std::vector<int64_t> table(segments.size() * chunks);  // [segments, chunks]
  // Calls visit(row, where its chunk starts, choice, the chunk's counter). The counters are a
  // private copy, since neighbouring rows of the table share cache lines.
  const auto walk = [&](auto&& visit) {
    parallel_tasks(segments.size(), [&](int64_t i) {
      std::vector<int64_t> counters(&table[i * chunks], &table[i * chunks] + chunks);
      const Range rows = segments[i].rows;
      for (int64_t row = rows.first, chunk = 0; row < rows.end(); ++row) {
        const int64_t choice = plan_.choice_in(row);
        if (!within(choice - chunk * length, length)) chunk = choice / length;
        visit(row, chunk * length, choice, counters[chunk]++);
      }
      std::copy(counters.begin(), counters.end(), &table[i * chunks]);
    });
  };

  walk([](int64_t, int64_t, int64_t, int64_t) {});
  parallel_tasks(chunks, [&](int64_t chunk) {
    int64_t *const counts = &counts_[chunk * experts_], next = 0;
    std::fill_n(counts, experts_, 0);
    for (size_t i = 0; i < segments.size(); ++i) {
      const int64_t own = std::exchange(table[i * chunks + chunk], next);
      counts[segments[i].expert] += own;
      next += own;
    }
    if (next > length) throw std::invalid_argument("plan must have no choice in two rows");
    std::exclusive_scan(counts, counts + experts_, &offsets_[chunk * experts_], int64_t{0});
    std::fill_n(&slots_[chunk * length], length, -1);
  });
  walk([&](int64_t whole_row, int64_t start, int64_t choice, int64_t row) {
    slots_[choice] = row;
    choices_[start + row] = choice - start;
    whole_rows_[start + row] = whole_row;
  });
}

TokenChunk TokenChunks::operator[](int64_t number) const {
  if (count_ == 1) return {{0, tokens_}, plan_};
  const int64_t first = number * chunk_tokens_, tokens = std::min(chunk_tokens_, tokens_ - first);
  const auto own = [&](const Buffer<int64_t>& array, int64_t step, Sizes sizes) {
    return shaped({&array[number * step], DType::kInt64}, sizes);
  };
  return {{first, tokens},
          {own(slots_, chunk_choices_, {tokens, k_}), own(counts_, experts_, {experts_}),
           own(offsets_, experts_, {experts_}), own(choices_, chunk_choices_, {tokens * k_})},
          &whole_rows_[number * chunk_choices_],
          std::accumulate(&counts_[0], &counts_[number * experts_], int64_t{0})};
}

void TokenChunks::zero_unused(const Matrix& all) const {
  if (count_ == 1) return whole_.zero_unused(all);
  const Matrix rest = all.rows_in({whole_.used_rows, all.rows - whole_.used_rows});
  parallel_for(rest.rows, rest.columns, [&](int64_t i) {
    std::fill_n(rest.rows_in({i, 1}).data, rest.columns * rest.element_bytes(), 0);
  });
}

}  // namespace fk::FK_ISA::experts
