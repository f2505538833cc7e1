// A long call takes its tokens in chunks, each with a plan of its own. What has a row for each
// choice then stays the size of one chunk, and its memory is touched for the first time only once.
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

struct TokenChunk {
  // This chunk's rows of a tensor [T, n]. A gradient that nobody wants stays empty.
  Output part_of(In by_token) const;

  // This chunk's rows of a matrix that holds those of all chunks, one chunk after another.
  Matrix rows_of(const Matrix& all) const { return all.rows_in({first_row, all.rows - first_row}); }

  int64_t whole_row(int64_t row) const { return whole_rows ? whole_rows[row] : row; }

  Range tokens;
  Plan plan;                            // whose tokens count from the chunk's first
  const int64_t* whole_rows = nullptr;  // row -> its row in the whole plan, unless that is this one
  int64_t first_row = 0;                // how many rows the chunks before it use
};

// Chunks set the order of sums, so they depend on the plan and the shapes alone.
class TokenChunks {
 public:
  TokenChunks(const Plan& plan, int64_t shortest_segment);

  int64_t count() const { return count_; }
  int64_t most_rows() const { return count_ > 1 ? chunk_choices_ : plan_.rows(); }
  TokenChunk operator[](int64_t number) const;

  // Zeroes the rows of `all` that no chunk's rows_of(all) uses.
  void zero_unused(const Matrix& all) const;

 private:
  void sort_rows();

  const Layout whole_;
  const Plan plan_;
  const int64_t tokens_ = plan_.slots.size[0], k_ = plan_.slots.size[1];
  const int64_t experts_ = plan_.counts.numel();
  const int64_t chunk_tokens_, chunk_choices_ = chunk_tokens_ * k_;
  const int64_t count_ = chunk_tokens_ < tokens_ ? ceil_div(tokens_, chunk_tokens_) : 1;
  // The chunks' arrays, end to end.
  Buffer<int64_t> slots_{0}, choices_{0}, whole_rows_{0};  // [count, chunk_choices]
  Buffer<int64_t> counts_{0}, offsets_{0};                 // [count, E]
};

}  // namespace fk::FK_ISA::experts
