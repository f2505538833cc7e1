// A well-filled sample's channels as two products: (weights @ values) / (weights @ mask).
//
// With few queries or many observed cells, this beats visiting the cells. Each lane is a channel.
#pragma once

#include "cpu/attention/sample.h"

namespace fk::FK_ISA::attention {

class MaskedProducts {
 public:
  MaskedProducts(const Problem& problem, Sample& sample) : p_(problem), sample_(sample) {}

  // Forms the sums for a tile's `weights` [live, tile_width]. Returns false if the cells must be
  // visited instead, because a channel underflows.
  bool average(Matrix weights, int64_t queries);

  // One of these follows a successful average().
  void write(const Slice& to);
  // Sets weight_grads [live, tile_width], and adds to value_grads [live, C] unless it is null.
  void differentiate(const Slice& grad, Matrix weights, Matrix weight_grads, Matrix value_grads);

 private:
  int64_t blocks() const { return ceil_div(sample_.live.count, block_keys_); }
  Matrix read_block(const Range& slots, int64_t member);

  const Problem& p_;
  Sample& sample_;
  const int64_t width_ = padded(p_.channels);
  const int64_t stride_ = 2 * width_ + kLanes;  // a power of two would crowd the cache's sets
  const int64_t block_keys_ = std::clamp<int64_t>((1 << 15) / stride_, 32, kSumBlock);
  Scratch<float> rows_, transposed_, group_sums_;
  Scratch<float> block_memory_;  // one for each member of the team
  Scratch<float> sums_;  // [queries, stride_]: each channel's average, then 1 / its denominator
};

}  // namespace fk::FK_ISA::attention
