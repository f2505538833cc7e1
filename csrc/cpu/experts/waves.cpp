#include "cpu/experts/waves.h"

#include <numeric>
#include <utility>

#include "routing.h"

namespace fk::FK_ISA::experts {
namespace {

// A wave must fill all its segments, and repay reading every weight and adding to its gradient.
int64_t tokens_in_wave(int64_t tokens, int64_t rows, int64_t experts, int64_t shortest_segment) {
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

Output Wave::part_of(In by_token) const {
  Output part{by_token};
  if (part.size[0] == 0) return part;
  part.data = matrix_of(by_token).rows_in(tokens).data;
  part.size[0] = tokens.count;
  return part;
}

Waves::Waves(const Plan& plan, int64_t shortest_segment)
    : whole(plan.counts, plan.offsets, plan.rows(), kTallBlock),
      plan_(plan),
      wave_tokens_(tokens_in_wave(tokens_, whole.used_rows, experts_, shortest_segment)) {
  if (count_ > 1) {
    sort_rows();
    return;
  }
  // The sum of a token's choices follows the slots, which must lead only to rows that get written.
  const int64_t *const slots = plan.slots.as<int64_t>(), rows = plan.rows();
  int64_t unpaired = std::count_if(slots, slots + tokens_ * k_,
                                   [rows](int64_t slot) { return within(slot, rows); });
  for (const Block& block : whole.blocks)
    for (int64_t row = block.rows.first; row < block.rows.end(); ++row)
      unpaired -= slots[plan.choice_in(row)] == row;
  if (unpaired != 0) throw std::invalid_argument("plan must pair each slot with an expert's row");
}

// A stable counting sort by wave, which leaves each wave's rows in the order of their experts.
// Routing each wave afresh with plan_routes would cost narrow layers a tenth of their time.
void Waves::sort_rows() {
  const int64_t waves = count_, length = wave_choices_;
  for (auto* array : {&slots_, &choices_, &whole_rows_}) *array = Buffer<int64_t>(waves * length);
  for (auto* array : {&counts_, &offsets_}) *array = Buffer<int64_t>(waves * experts_);
  const std::vector<Segment> segments = whole.segments(0);
  std::vector<int64_t> table(segments.size() * waves);  // [segments, waves]
  // Calls visit(row, where its wave starts, choice, the wave's counter). The counters are a private
  // copy, since neighbouring rows of the table share cache lines.
  const auto walk = [&](auto&& visit) {
    parallel_tasks(segments.size(), [&](int64_t i) {
      std::vector<int64_t> counters(&table[i * waves], &table[i * waves] + waves);
      const Range rows = segments[i].rows;
      for (int64_t row = rows.first, wave = 0; row < rows.end(); ++row) {
        const int64_t choice = plan_.choice_in(row);
        if (!within(choice - wave * length, length)) wave = choice / length;
        visit(row, wave * length, choice, counters[wave]++);
      }
      std::copy(counters.begin(), counters.end(), &table[i * waves]);
    });
  };

  walk([](int64_t, int64_t, int64_t, int64_t) {});
  parallel_tasks(waves, [&](int64_t wave) {
    int64_t *const counts = &counts_[wave * experts_], next = 0;
    std::fill_n(counts, experts_, 0);
    for (size_t i = 0; i < segments.size(); ++i) {
      const int64_t own = std::exchange(table[i * waves + wave], next);
      counts[segments[i].expert] += own;
      next += own;
    }
    if (next > length) throw std::invalid_argument("plan must have no choice in two rows");
    std::exclusive_scan(counts, counts + experts_, &offsets_[wave * experts_], int64_t{0});
    std::fill_n(&slots_[wave * length], length, -1);
  });
  walk([&](int64_t whole_row, int64_t start, int64_t choice, int64_t row) {
    slots_[choice] = row;
    choices_[start + row] = choice - start;
    whole_rows_[start + row] = whole_row;
  });
}

Wave Waves::operator[](int64_t number) const {
  if (count_ == 1) return {{0, tokens_}, plan_};
  const int64_t first = number * wave_tokens_, tokens = std::min(wave_tokens_, tokens_ - first);
  const auto own = [&](const Buffer<int64_t>& array, int64_t step, Sizes sizes) {
    return shaped({&array[number * step], DType::kInt64}, sizes);
  };
  return {{first, tokens},
          {own(slots_, wave_choices_, {tokens, k_}), own(counts_, experts_, {experts_}),
           own(offsets_, experts_, {experts_}), own(choices_, wave_choices_, {tokens * k_})},
          &whole_rows_[number * wave_choices_]};
}

}  // namespace fk::FK_ISA::experts
