// What the forward and backward passes of the routed FFN share: the hidden layer, a slab at a time.
//
// Each pass has two schedules. Fused, one thread takes a block through both layers, and the hidden
// layer never leaves its cache. Staged, all threads finish one product before the next, which
// suits weights that are too large for the cache and blocks that are too few for the threads.
#pragma once

#include "cpu/dropout.h"
#include "cpu/experts/activation.h"
#include "cpu/experts/multiply.h"
#include "cpu/experts/token_chunks.h"

namespace fk::FK_ISA::experts {

// The gradient of a routing weight is added up from sums over this many hidden units.
constexpr int64_t kUnitGroup = kEpilogueColumns;

// At this length a segment's partial sums are smaller than its hidden layer would be.
inline int64_t shortest_segment(Weights w1, Weights w2) { return 2 * (w1.columns + w2.rows); }

// One chunk of a call.
struct Ffn {
  Ffn(const TokenChunk& chunk, In x, In weights, Weights w1, Biases b1, Weights w2, In seed,
      double dropout_p, const std::string& activation, DType dtype);

  // A matrix with a row for each token, as one with a row for each of the chunk's.
  Matrix gathered(In by_token) const;

  // The rows of w1 behind these hidden units: with a gated activation, half 1 follows half 0.
  Range preactivations_of(Range units, int half) const {
    return {half * hidden + units.first, units.count};
  }

  uint32_t dropout_key(int64_t row) const {
    return dropout.active ? dropout.row_key(chunk.whole_row(row)) : 0;
  }

  // Whether to fuse a pass whose longest task would have this many rows.
  bool fuses(int64_t most_rows) const;

  const TokenChunk& chunk;
  Weights w1;
  Biases b1;
  Weights w2;
  const DType dtype;
  const Activation activation;
  const Dropout dropout;
  const Layout layout;
  const int64_t width, hidden, out_width;
  const int halves;
  const int64_t slab_units;         // how many hidden units a slab holds
  const Buffer<int64_t> tokens;     // row -> token
  const Buffer<float> row_weights;  // row -> routing weight
};

// One thread's slab: some hidden units of one block.
class HiddenSlab {
 public:
  // `saved` [chunk rows, w1 rows] keeps the pre-activations between the passes. It may be absent.
  HiddenSlab(const Ffn& ffn, const Matrix& saved, bool for_backward);

  void move_to(const Block& block, Range units);

  // From the block's rows of x, sets hidden() to the hidden layer after activation and dropout.
  void forward(const Matrix& x) const;

  // From the block's rows of x and of the output's gradient, sets preactivations() to their own
  // gradient, and hidden() to the hidden layer times the routing weights. The routing weights'
  // gradient goes to `group_sums` [block rows, unit groups]. b1's is added to `b1_sums` [w1 rows],
  // unless that is null.
  void backward(const Matrix& x, const Matrix& grad, const Matrix& group_sums,
                float* b1_sums) const;

  // Sets hidden() as backward() does, from the saved pre-activations alone.
  void restore_hidden() const;

  Matrix preactivations(int half) const { return view(preactivations_[half]); }
  Matrix hidden() const { return view(for_backward_ ? hidden_ : preactivations_[0]); }

  // This slab's part of a matrix with a row for each of the chunk's, and a column for each of w1's.
  Matrix part_of(const Matrix& all, int half) const {
    return all.rows_in(block_.rows).columns_in(ffn_.preactivations_of(units_, half));
  }

 private:
  Matrix view(const ScratchMatrix& scratch) const {
    return scratch.shaped(block_.rows.count, units_.count);
  }

  // Where the pre-activations lie in float32: among the saved ones if those are, or else in
  // scratch.
  Matrix float_preactivations(int half) const {
    return saved_.dtype == DType::kFloat32 ? part_of(saved_, half) : preactivations(half);
  }

  // The first layer's product. The epilogue runs where every half is ready.
  void compute_preactivations(const Matrix& x, const Epilogue* epilogue) const;

  // Makes float_preactivations() valid in this part, if they were saved in 16 bits.
  void widen_saved(Range rows, Range columns) const;

  // The elementwise steps of the two passes, on a part of the slab.
  template <class Function>
  void activate(Range rows, Range columns) const;
  template <class Function>
  void differentiate(Range rows, Range columns, const Matrix& group_sums) const;

  const Ffn& ffn_;
  const Matrix saved_;
  const bool for_backward_;
  const ScratchMatrix preactivations_[2], hidden_;
  Block block_{};
  Range units_{};
};

}  // namespace fk::FK_ISA::experts
