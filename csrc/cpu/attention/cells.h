// A sample's observed values, in runs: one for each channel in each block of its live keys.
//
// A block's weights stay in the cache while all its runs are walked, however long the sample is.
#pragma once

#include "cpu/attention/sample.h"

namespace fk::FK_ISA::attention {

class Cells {
 public:
  Cells(const Problem& problem, Sample& sample) : p_(problem), sample_(sample) {}

  // Fills `slots` and `values` for the current sample, unless that has been done.
  void list();

  Range slots_of(int64_t block) const { return {sample_.live.count, blocks, block}; }

  struct Run {
    int64_t first, end;
  };
  Run run(int64_t block, int64_t c) const {
    const int64_t* const start = &starts_[block * (p_.channels + 1) + c];
    return {start[0], start[1]};
  }

  // The size of an array with a number for each cell. Each member of the team lists its cells with
  // whole-vector stores, so a vector's gap follows its share.
  int64_t room() const { return sample_.observed + p_.team.size * kLanes; }

  // Adds a number for each cell to its place in `to` [live, C].
  void add_to(const float* by_cell, Matrix to) const;

  int64_t blocks = 0;
  Scratch<int32_t> slots;  // [cells]: cell -> its key's slot
  Scratch<float> values;   // [cells]: cell -> its value, less the channel's centre

 private:
  void list_blocks(const Range& own, Matrix strip);
  void transpose_strip(const Range& block, Matrix rows, int64_t c, Matrix strip);

  const Problem& p_;
  Sample& sample_;
  int64_t listed_ = -1;
  Scratch<int64_t> starts_;  // [blocks, C + 1]: (block, channel) -> its run's first cell
  Scratch<float> strips_;
};

}  // namespace fk::FK_ISA::attention
