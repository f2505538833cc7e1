// The threads that work on one task together, when a call has too few tasks to go round.
//
// A team's size follows the number of threads, so it must not change the order of any sum.
#pragma once

#include "cpu/matrix.h"

namespace fk::FK_ISA::attention {

// Part `index` of `parts` even parts of [0, count).
struct Range {
  Range(int64_t count, int64_t parts, int64_t index)
      : index(index), first(count * index / parts), end(count * (index + 1) / parts) {}
  int64_t count() const { return end - first; }
  const int64_t index, first, end;
};

// Where a sum goes. Its rows are dense, and padded to whole vectors.
struct Total {
  Matrix matrix;
  int64_t rows, columns;
  bool adds = false;  // to what is there
};

struct Team {
  int64_t size = 1;

  // Calls body(part) for parts that cover [0, count). Each has its own index, below `size`.
  template <class Body>
  FK_INLINE void share(int64_t count, Body&& body) const {
    const int64_t parts = std::min(size, count);
    if (parts <= 1) return body(Range(count, 1, 0));
    parallel_tasks(parts, [&](int64_t part) { body(Range(count, parts, part)); });
  }

  // Cuts the keys into `blocks` even blocks, and sums one term for each into `total`.
  // body(block, member, to, adds) writes its block's term to `to`, or adds it if `adds`. It may use
  // the scratch of that member of the team.
  template <class Body>
  void sum(int64_t keys, int64_t blocks, const Total& total, Scratch<float>& memory,
           Body&& body) const {
    if (blocks == 1) return body(Range(keys, 1, 0), 0, total.matrix, total.adds);
    // Groups of blocks are summed apart, then in their order. A lone thread keeps one at a time.
    constexpr int64_t kGroupKeys = 256, kMostGroups = 32;
    const int64_t groups = std::clamp<int64_t>(keys / kGroupKeys, 1, std::min(blocks, kMostGroups));
    const int64_t width = padded(total.columns), kept = size > 1 ? groups - 1 : groups > 1;
    float* const others = memory.reserve(kept * total.rows * width);
    const auto sum_of = [&](int64_t group) -> Matrix {
      if (group == 0) return total.matrix;
      return {others + (size > 1 ? group - 1 : 0) * total.rows * width, width};
    };
    const auto add = [&](int64_t group, const Range& rows) {
      for (int64_t i = rows.first; i < rows.end; ++i) {
        float *const to = total.matrix.row(i), *const from = sum_of(group).row(i);
        for (int64_t j = 0; j < width; j += kLanes) store(to + j, load(to + j) + load(from + j));
      }
    };
    share(groups, [&](const Range& own) {
      for (int64_t group = own.first; group < own.end; ++group) {
        const Range its(blocks, groups, group);
        for (int64_t block = its.first; block < its.end; ++block)
          body(Range(keys, blocks, block), own.index, sum_of(group),
               block > its.first || (group == 0 && total.adds));
        if (size == 1 && group > 0) add(group, {total.rows, 1, 0});
      }
    });
    if (size == 1 || groups == 1) return;
    share(total.rows, [&](const Range& rows) {
      for (int64_t group = 1; group < groups; ++group) add(group, rows);
    });
  }
};

}  // namespace fk::FK_ISA::attention
