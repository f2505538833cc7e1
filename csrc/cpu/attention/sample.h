// What one sample observed: its live keys, its mask as bits, and the centre of each channel.
#pragma once

#include <vector>

#include "cpu/attention/problem.h"

namespace fk::FK_ISA::attention {

// How a sample's averages are formed.
enum class Form {
  kDense,     // one softmax for all channels, since every live key has them all and none is dropped
  kProducts,  // MaskedProducts, except for a tile in which a channel underflows
  kCells,     // CellSoftmax
};

class Sample {
 public:
  explicit Sample(const Problem& problem) : p_(problem) {}

  // Does nothing if this sample is the one already held.
  void move_to(int64_t sample);

  // Which of the vector of channels from c the key in this slot observed.
  FK_INLINE IntVec seen(int64_t slot, int64_t c) const {
    return lanes_of(&bits_[slot * bits_stride_], c);
  }
  // The same for all keys together.
  FK_INLINE IntVec ever_seen(int64_t c) const { return lanes_of(ever_.data(), c); }
  bool is_empty(int64_t c) const { return !(ever_[c >> 6] >> (c & 63) & 1); }
  // Whether some channel gives the mean of its values.
  bool has_means() const { return p_.mean && p_.keys > 0 && empty_channels > 0; }

  // The number of observed cells at the slots before this one.
  int64_t cells_before(int64_t slot) const;

  // [count, C]: the values at these slots, masked or not, for one member of the team. Its next call
  // may overwrite them.
  Matrix values(int64_t first, int64_t count, int64_t member = 0, Team readers = {});
  Matrix all_values() { return values(0, live.count, 0, p_.team); }

  // [padded C]: a channel's value nearest to 0 if all its values have one sign, and otherwise 0.
  // Subtracting it makes no value larger, and keeps the digits of the gradients of query and key,
  // which depend only on the values' differences.
  const float* centres();

  int64_t index = -1;
  // The keys at which some channel is observed, each in its `slot`. No other key is ever read.
  RowSet live{0};
  int64_t observed = 0;  // cells
  int64_t empty_channels = 0;
  Form form = Form::kCells;

 private:
  // The values at some slots.
  struct Window {
    Scratch<float> memory;
    Matrix rows{};
    int64_t first = 0, count = 0;
  };

  static FK_INLINE IntVec lanes_of(const uint64_t* words, int64_t c) {
    const int32_t bits = words[c >> 6] >> (c & 63);
    return (bits & (1 << lane_numbers())) != 0;
  }

  void find_live_keys();
  Form fastest_form() const;
  void find_centres();

  const Problem& p_;
  const int64_t words_ = ceil_div(p_.channels, 64);
  const int64_t bits_stride_ = p_.has_channel_mask() ? words_ : 0;
  Scratch<int32_t> live_keys_;
  Scratch<uint64_t> bits_, ever_;  // [live or 1, words_] and [words_]: a bit for each channel
  Scratch<float> lowest_, centres_;
  std::vector<Window> windows_ = std::vector<Window>(p_.team.size);
  bool has_centres_ = false;
};

}  // namespace fk::FK_ISA::attention
