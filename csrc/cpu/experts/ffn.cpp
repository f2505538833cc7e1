#include "cpu/experts/ffn.h"

#include "cpu/experts/multiply.h"

namespace fk::FK_ISA::experts {
namespace {

int64_t block_rows(Weights w2, int64_t width) {
  return w2.columns * (width + w2.rows) <= 1 << 18 ? kShortBlock : kTallBlock;
}

// A tile of few rows is made wide, so that the weights are read in long stretches.
int64_t units_in_tile(const Layout& layout, int64_t hidden) {
  const int64_t short_fit = kShortBlock / std::max<int64_t>(layout.tallest, 1) * 256;
  const int64_t widest = layout.tallest > kShortBlock ? 512 : short_fit;
  return std::clamp<int64_t>(hidden, 1, even_part(hidden, widest, kUnitGroup));
}

}  // namespace

Ffn::Ffn(const Wave& wave, In x, In weights, Weights w1, Biases b1, Weights w2, In seed,
         double dropout_p, const std::string& activation_name, DType dtype)
    : wave(wave),
      w1(w1),
      b1(b1),
      w2(w2),
      dtype(dtype),
      activation(activation_named(activation_name)),
      dropout(seed, dropout_p),
      layout(wave.plan.counts, wave.plan.offsets, wave.plan.rows(), block_rows(w2, x.size[1])),
      width(x.size[1]),
      hidden(w2.columns),
      out_width(w2.rows),
      halves(is_gated(activation) ? 2 : 1),
      tile_units(units_in_tile(layout, hidden)),
      tokens(layout.rows),
      row_weights(layout.rows) {
  const int64_t k = wave.plan.slots.size[1];
  const float* const own_weights = wave.part_of(weights).as<float>();
  parallel_for(layout.blocks.size(), 4 * layout.tallest, [&](int64_t block) {
    const Range rows = layout.blocks[block].rows;
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t choice = wave.plan.choice_in(row);
      tokens[row] = choice / k;
      row_weights[row] = own_weights[choice];
    }
  });
}

Matrix Ffn::gathered(In by_token) const {
  Matrix matrix = matrix_of(wave.part_of(by_token));
  matrix.rows = layout.rows;
  matrix.index = tokens.data();
  return matrix;
}

bool Ffn::fuses(int64_t most_rows) const {
  // Each thread's scratch holds whole rows, and for 16-bit gradients a whole expert.
  const int64_t parameters = hidden * (halves * width + out_width);
  if (std::max(width, out_width) > 2048 || parameters > 1 << 22) return false;
  // The longest task must be a small share of the work, or over in a moment.
  const int64_t longest = most_rows + kTrafficInRows;
  const int64_t total = layout.used_rows + kTrafficInRows * int64_t(layout.blocks.size());
  return 12 * longest <= total || longest * parameters <= 1 << 23;
}

HiddenTile::HiddenTile(const Ffn& ffn, bool for_backward)
    : ffn_(ffn),
      for_backward_(for_backward),
      preactivations_{{ffn.layout.tallest, ffn.tile_units},
                      {ffn.halves > 1 ? ffn.layout.tallest : 0, ffn.tile_units}},
      hidden_(for_backward ? ffn.layout.tallest : 0, ffn.tile_units) {}

void HiddenTile::move_to(const Block& block, Range units) {
  block_ = block;
  units_ = units;
}

void HiddenTile::compute(const Matrix& x) {
  for (int half = 0; half < ffn_.halves; ++half) {
    const Range own = ffn_.preactivations_of(units_, half);
    const Matrix weight = matrix_of(ffn_.w1, block_.expert).rows_in(own);
    const Matrix z = preactivations(half), bias = matrix_of(ffn_.b1, block_.expert).columns_in(own);
    multiply(Product::kOutput, x, weight, {z, false, bias ? z : Matrix{}, bias}, ffn_.dtype);
  }
}

void HiddenTile::restore(const Matrix& saved) {
  for (int half = 0; half < ffn_.halves; ++half)
    copy(saved.rows_in(block_.rows).columns_in(ffn_.preactivations_of(units_, half)),
         preactivations(half));
}

void HiddenTile::save(const Matrix& all) const {
  for (int half = 0; half < ffn_.halves; ++half)
    copy(preactivations(half),
         all.rows_in(block_.rows).columns_in(ffn_.preactivations_of(units_, half)));
}

void HiddenTile::activate() {
  const Dropout dropout = ffn_.dropout;
  const Range units = units_;
  with_activation(ffn_.activation, [&](auto function) {
    constexpr bool gated = function.kGated;
    for (int64_t i = 0; i < block_.rows.count; ++i) {
      float* const z = preactivations(0).row(i);
      const float* const second = gated ? preactivations(1).row(i) : nullptr;
      const uint32_t key = dropout.row_key(ffn_.wave.whole_row(block_.rows.first + i));
      for (int64_t j = 0; j < units.count; j += kLanes) {
        const int64_t n = units.count - j;
        Vec value = function(load(z + j, n)).value * dropout.factor(key, units.first + j);
        if (gated) value *= load(second + j, n);
        store(z + j, value);
      }
    }
  });
}

void HiddenTile::differentiate(const Matrix& grad, const Matrix& group_sums) {
  const Matrix weight = matrix_of(ffn_.w2, block_.expert).columns_in(units_);
  multiply(Product::kInputGrad, grad, weight, {hidden()}, ffn_.dtype);

  const Dropout dropout = ffn_.dropout;
  const Range units = units_;
  with_activation(ffn_.activation, [&](auto function) {
    constexpr bool gated = function.kGated;
    for (int64_t i = 0; i < block_.rows.count; ++i) {
      float *const z = preactivations(0).row(i), *const h = hidden().row(i);
      float* const second = gated ? preactivations(1).row(i) : nullptr;
      float* const sums = group_sums.row(i) + units.first / kUnitGroup;
      const uint32_t key = dropout.row_key(ffn_.wave.whole_row(block_.rows.first + i));
      const float row_weight = ffn_.row_weights[block_.rows.first + i];
      Vec sum{};
      for (int64_t j = 0; j < units.count; j += kLanes) {
        const int64_t n = units.count - j;
        const Vec factor = dropout.factor(key, units.first + j), incoming = load(h + j, n);
        const Vec scaled = incoming * factor * row_weight;
        auto [value, slope] = function(load(z + j, n));
        if (gated) {
          const Vec other = load(second + j, n);
          store(second + j, scaled * value);
          value *= other;
          slope *= other;
        }
        value *= factor;
        sum += incoming * value;
        store(z + j, scaled * slope);
        store(h + j, value * row_weight);
        if (n <= kLanes || (j + kLanes) % kUnitGroup == 0) {
          sums[j / kUnitGroup] = reduce_sum(sum);
          sum = Vec{};
        }
      }
    }
  });
}

}  // namespace fk::FK_ISA::experts
