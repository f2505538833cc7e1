// What the forward and backward passes of the routed FFN share: the hidden layer, a tile at a time.
//
// Each pass has two schedules. Fused, one thread takes a block through both layers, and the hidden
// layer never leaves its cache. Staged, all threads finish one product before the next, which
// suits weights that are too large for the cache and blocks that are too few for the threads.
#pragma once

#include "cpu/dropout.h"
#include "cpu/experts/activation.h"
#include "cpu/experts/waves.h"

namespace fk::FK_ISA::experts {

// The gradient of a routing weight is added up from sums over this many hidden units.
constexpr int64_t kUnitGroup = 64;

// At this length a segment's partial sums are smaller than its hidden layer would be.
inline int64_t shortest_segment(Weights w1, Weights w2) { return 2 * (w1.columns + w2.rows); }

// One wave of a call.
struct Ffn {
  Ffn(const Wave& wave, In x, In weights, Weights w1, Biases b1, Weights w2, In seed,
      double dropout_p, const std::string& activation, DType dtype);

  // A matrix with a row for each token, as one with a row for each of the wave's.
  Matrix gathered(In by_token) const;

  // The rows of w1 behind these hidden units: with a gated activation, half 1 follows half 0.
  Range preactivations_of(Range units, int half) const {
    return {half * hidden + units.first, units.count};
  }

  // Whether to fuse a pass whose longest task would have this many rows.
  bool fuses(int64_t most_rows) const;

  const Wave& wave;
  Weights w1;
  Biases b1;
  Weights w2;
  const DType dtype;
  const Activation activation;
  const Dropout dropout;
  const Layout layout;
  const int64_t width, hidden, out_width;
  const int halves;
  const int64_t tile_units;         // how many hidden units a tile holds
  const Buffer<int64_t> tokens;     // row -> token
  const Buffer<float> row_weights;  // row -> routing weight
};

// One thread's view of some hidden units of one block.
class HiddenTile {
 public:
  HiddenTile(const Ffn& ffn, bool for_backward);

  void move_to(const Block& block, Range units);

  // Both set the pre-activations: from the block's rows of x, or from all that were saved.
  void compute(const Matrix& x);
  void restore(const Matrix& saved);

  // Writes preactivations(), whatever they hold by now, to their place among all rows.
  void save(const Matrix& all) const;

  // Turns the pre-activations into hidden(), after activation and dropout.
  void activate();

  // Given the block's rows of the output's gradient, turns the pre-activations into their gradient,
  // and sets hidden() to the hidden layer times the routing weights. The routing weights' gradient
  // goes to `group_sums` [block rows, unit groups].
  void differentiate(const Matrix& grad, const Matrix& group_sums);

  Matrix preactivations(int half) const { return view(preactivations_[half]); }
  Matrix hidden() const { return view(for_backward_ ? hidden_ : preactivations_[0]); }

 private:
  Matrix view(const Tile& tile) const { return tile.shaped(block_.rows.count, units_.count); }

  const Ffn& ffn_;
  const bool for_backward_;
  const Tile preactivations_[2], hidden_;
  Block block_{};
  Range units_{};
};

}  // namespace fk::FK_ISA::experts
