// What one sample observed, in the form that the kernels walk.
#pragma once

#include "cpu/attention/problem.h"

namespace fk::FK_ISA::attention {

// One observed value. `slot` is its key's place among the live keys.
struct Cell {
  int32_t slot;
  float value;
};

// A channel's result is `centre` plus the weighted mean of its cells' values.
struct Channel {
  int64_t first, end;  // its cells
  float centre;
  bool unobserved;  // any cells then stand for the mean of all values, with even weights
};

class Sample {
 public:
  explicit Sample(const Problem& problem) : p_(problem) {}

  // Does nothing if this sample is the one already held.
  void load(int64_t sample);

  // Fills `channels` and `cells`, unless that has been done.
  void list_cells();

  // The key of a channel's cell i.
  int64_t key_of(const Channel& channel, int64_t i) const {
    return channel.unobserved ? i - channel.first : live.indices[cells[i].slot];
  }

  // Which of the vector of channels from c this key observed, for a mask that has channels.
  FK_INLINE IntVec seen(int64_t slot, int64_t c) const {
    const int32_t bits = bits_[slot * words_ + (c >> 6)] >> (c & 63);
    return (bits & (1 << lane_numbers())) != 0;
  }

  // [Lk, C], from the gradient of each cell's value.
  Matrix spread_cell_grads(const float* cell_grads, Scratch<float>& scratch) const;

  int64_t index = -1;
  RowSet live{0};        // the keys at which some channel is observed; no other key is ever read
  int64_t observed = 0;  // cells

  // If every live key has every channel and nothing is dropped, one softmax serves all channels,
  // and the sample is `dense`: it is held as `values` [live, C]. Any other can list its cells.
  bool dense = false;
  Matrix values{};
  Scratch<Channel> channels;
  Scratch<Cell> cells;
  int64_t cell_count = 0;

 private:
  void find_live_keys();
  template <class Body>
  void for_each_observed(Body&& body) const;
  template <class T>
  void sort_cells(const Slice& value);
  template <class T>
  void list_unobserved(const Slice& value);
  void centre(Channel& channel);

  const Problem& p_;
  const int64_t words_ = ceil_div(p_.channels, 64);
  bool has_cells_ = false;
  Scratch<int32_t> live_keys_, unobserved_;
  Scratch<uint64_t> bits_;  // [live, words_]: the mask, a bit for each channel
  Scratch<float> values_;
  Scratch<double> sums_;
};

}  // namespace fk::FK_ISA::attention
