// A long call takes its tokens in waves, each with a plan of its own. What has a row for each
// choice then stays the size of one wave, and its memory is touched for the first time only once.
#pragma once

#include "cpu/experts/layout.h"
#include "cpu/temporary.h"

namespace fk::FK_ISA::experts {

// What the experts read of a RoutingPlan.
struct Plan {
  Plan(In slots, In counts, In offsets, In choices);

  int64_t rows() const { return choices.size[0]; }
  // Throws unless this row, which an expert owns, holds one.
  int64_t choice_in(int64_t row) const;

  Tensor slots, counts, offsets, choices;
};

struct Wave {
  // This wave's rows of a tensor [T, n]. A gradient that nobody wants stays empty.
  Output part_of(In by_token) const;

  // A matrix with a row for each of the whole plan's, as one with a row for each of this wave's.
  Matrix rows_of(Matrix whole) const {
    whole.index = whole_rows;
    return whole;
  }
  int64_t whole_row(int64_t row) const { return whole_rows ? whole_rows[row] : row; }

  Range tokens;
  Plan plan;                            // whose tokens count from the wave's first
  const int64_t* whole_rows = nullptr;  // row -> its row in the whole plan, unless that is this one
};

// Waves set the order of sums, so they depend on the plan and the shapes alone.
class Waves {
 public:
  Waves(const Plan& plan, int64_t shortest_segment);

  int64_t count() const { return count_; }
  int64_t most_rows() const { return count_ > 1 ? wave_choices_ : plan_.rows(); }
  Wave operator[](int64_t number) const;

  const Layout whole;

 private:
  void sort_rows();

  const Plan plan_;
  const int64_t tokens_ = plan_.slots.size[0], k_ = plan_.slots.size[1];
  const int64_t experts_ = plan_.counts.numel();
  const int64_t wave_tokens_, wave_choices_ = wave_tokens_ * k_;
  const int64_t count_ = wave_tokens_ < tokens_ ? ceil_div(tokens_, wave_tokens_) : 1;
  // The waves' arrays, end to end.
  Buffer<int64_t> slots_{0}, choices_{0}, whole_rows_{0};  // [count, wave_choices]
  Buffer<int64_t> counts_{0}, offsets_{0};                 // [count, E]
};

}  // namespace fk::FK_ISA::experts
