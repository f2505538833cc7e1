// How a plan's rows are cut up for the cache and for the threads.
#pragma once

#include <vector>

#include "cpu/experts/matrix.h"

namespace fk::FK_ISA::experts {

// Short blocks keep their scratch in the L2 cache. Tall ones pack each weight less often.
constexpr int64_t kShortBlock = 264, kTallBlock = 528;

// Reading a weight takes about as long as multiplying this many rows by it.
constexpr int64_t kTrafficInRows = 16;

constexpr int64_t kSegmentsWanted = 64;

// Rows of one expert that go through a product together.
struct Block {
  int64_t expert;
  Range rows;
};

// Blocks of one expert, in a row, whose weight gradients are summed in one place.
struct Segment {
  int64_t expert;
  Range blocks, rows;
};

// Some columns of the result of one block or segment.
struct Piece {
  int64_t owner;
  Range columns;
};

// Blocks and segments set the order of sums, so they depend on the plan and the shapes alone.
// Only pieces, which do not, depend on the number of threads.
struct Layout {
  // Throws unless every expert's rows lie in order among the first `rows`.
  Layout(In counts, In offsets, int64_t rows, int64_t block_rows);

  // An expert is cut only into segments of at least about `shortest` rows.
  std::vector<Segment> segments(int64_t shortest) const;

  // Zeroes the rows that no expert owns.
  void zero_unused(const Matrix& out) const;

  int64_t rows, used_rows = 0;
  int64_t tallest = 0;  // the most rows in a block
  std::vector<Block> blocks;
};

// Cuts `columns` columns of each block or segment into enough pieces to keep every thread busy.
// Each starts at a multiple of `unit`.
template <class Owner>
std::vector<Piece> share_out(const std::vector<Owner>& owners, int64_t columns, int64_t unit) {
  constexpr int64_t kPiecesPerThread = 6;
  int64_t total = 0;
  for (const Owner& owner : owners) total += owner.rows.count + kTrafficInRows;
  const int64_t wanted = thread_count > 1 ? kPiecesPerThread * thread_count : 1;

  std::vector<Piece> pieces;
  for (int64_t i = 0; i < int64_t(owners.size()); ++i) {
    const int64_t parts = ceil_div((owners[i].rows.count + kTrafficInRows) * wanted, total);
    const int64_t width = std::max(unit, round_up(ceil_div(columns, parts), unit));
    for_each_part({0, columns}, width, [&](Range part) { pieces.push_back({i, part}); });
  }
  return pieces;
}

}  // namespace fk::FK_ISA::experts
