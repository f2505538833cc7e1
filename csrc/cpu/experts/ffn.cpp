#include "cpu/experts/ffn.h"

namespace fk::FK_ISA::experts {
namespace {

int64_t block_rows(Weights w2, int64_t width) {
  return w2.columns * (width + w2.rows) <= 1 << 18 ? kShortBlock : kTallBlock;
}

// A slab of few rows is made wide, so that the weights are read in long stretches.
int64_t units_in_slab(const Layout& layout, int64_t hidden) {
  const int64_t short_fit = kShortBlock / std::max<int64_t>(layout.tallest, 1) * 256;
  const int64_t widest = layout.tallest > kShortBlock ? 512 : short_fit;
  return std::clamp<int64_t>(hidden, 1, even_part(hidden, widest, kUnitGroup));
}

}  // namespace

Ffn::Ffn(const TokenChunk& chunk, In x, In weights, Weights w1, Biases b1, Weights w2, In seed,
         double dropout_p, const std::string& activation_name, DType dtype)
    : chunk(chunk),
      w1(w1),
      b1(b1),
      w2(w2),
      dtype(dtype),
      activation(activation_named(activation_name)),
      dropout(seed, dropout_p),
      layout(chunk.plan.counts, chunk.plan.offsets, chunk.plan.rows(), block_rows(w2, x.size[1])),
      width(x.size[1]),
      hidden(w2.columns),
      out_width(w2.rows),
      halves(is_gated(activation) ? 2 : 1),
      slab_units(units_in_slab(layout, hidden)),
      tokens(layout.rows),
      row_weights(layout.rows) {
  const int64_t k = chunk.plan.slots.size[1];
  const float* const own_weights = chunk.part_of(weights).as<float>();
  parallel_for(layout.blocks.size(), 4 * layout.tallest, [&](int64_t block) {
    const Range rows = layout.blocks[block].rows;
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t choice = chunk.plan.choice_in(row);
      tokens[row] = choice / k;
      row_weights[row] = own_weights[choice];
    }
  });
}

Matrix Ffn::gathered(In by_token) const {
  Matrix matrix = matrix_of(chunk.part_of(by_token));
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

HiddenSlab::HiddenSlab(const Ffn& ffn, const Matrix& saved, bool for_backward)
    : ffn_(ffn),
      saved_(saved),
      for_backward_(for_backward),
      preactivations_{{ffn.layout.tallest, ffn.slab_units},
                      {ffn.halves > 1 ? ffn.layout.tallest : 0, ffn.slab_units}},
      hidden_(for_backward ? ffn.layout.tallest : 0, ffn.slab_units) {}

void HiddenSlab::move_to(const Block& block, Range units) {
  block_ = block;
  units_ = units;
}

void HiddenSlab::compute_preactivations(const Matrix& x, const Epilogue* epilogue) const {
  for (int half = 0; half < ffn_.halves; ++half) {
    const Range own = ffn_.preactivations_of(units_, half);
    const Result z{
        float_preactivations(half), false, {}, matrix_of(ffn_.b1, block_.expert).columns_in(own)};
    multiply(Product::kOutput, x, matrix_of(ffn_.w1, block_.expert).rows_in(own), z, ffn_.dtype,
             half == ffn_.halves - 1 ? epilogue : nullptr);
  }
}

template <class Function>
__attribute__((flatten)) void HiddenSlab::activate(Range rows, Range columns) const {
  const Dropout dropout = ffn_.dropout;
  const Matrix first = float_preactivations(0), out = hidden();
  const Matrix second = float_preactivations(Function::kGated);
  const int64_t first_unit = units_.first;
  for (int64_t i = rows.first; i < rows.end(); ++i) {
    const float *const z = first.row(i), *const other = second.row(i);
    float* const h = out.row(i);
    const uint32_t key = ffn_.dropout_key(block_.rows.first + i);
    const float row_weight = for_backward_ ? ffn_.row_weights[block_.rows.first + i] : 1.f;
    for_each_vector(columns.count, [&](int64_t start, int64_t n) {
      const int64_t j = columns.first + start;
      Vec value = Function{}(load(z + j, n)).value;
      if (dropout.active) value *= dropout.factor(key, first_unit + j);
      if (Function::kGated) value *= load(other + j, n);
      store(h + j, value * row_weight);
    });
  }
}

void HiddenSlab::forward(const Matrix& x) const {
  Epilogue epilogue{[this](Range rows, Range columns) {
    for (int half = 0; half < ffn_.halves && saved_.is_16_bits(); ++half)
      copy(preactivations(half).part(rows, columns), part_of(saved_, half).part(rows, columns));
    with_activation(ffn_.activation,
                    [&](auto function) { activate<decltype(function)>(rows, columns); });
  }};
  if (saved_.is_16_bits()) epilogue.reads = part_of(saved_, 0);
  compute_preactivations(x, &epilogue);
}

template <class Function>
__attribute__((flatten)) void HiddenSlab::differentiate(Range rows, Range columns,
                                                        const Matrix& group_sums) const {
  const Dropout dropout = ffn_.dropout;
  constexpr bool kGated = Function::kGated;
  const Matrix first = float_preactivations(0), second = float_preactivations(kGated);
  const Matrix first_grad = preactivations(0), second_grad = preactivations(kGated);
  const Matrix layer = hidden();  // which holds its own gradient on the way in
  const int64_t first_unit = units_.first;
  for (int64_t i = rows.first; i < rows.end(); ++i) {
    const float *const z = first.row(i), *const other = second.row(i);
    float *const z_grad = first_grad.row(i), *const other_grad = second_grad.row(i);
    float *const h = layer.row(i), *const sums = group_sums.row(i);
    const uint32_t key = ffn_.dropout_key(block_.rows.first + i);
    const float row_weight = ffn_.row_weights[block_.rows.first + i];
    for_each_part(columns, kUnitGroup, [&](Range group) {
      Vec sum{};
      for_each_vector(group.count, [&](int64_t start, int64_t n) {
        const int64_t j = group.first + start;
        auto [value, slope] = Function{}(load(z + j, n));
        if (dropout.active) {
          const Vec factor = dropout.factor(key, first_unit + j);
          value *= factor, slope *= factor;
        }
        const Vec incoming = load(h + j, n), scaled = incoming * row_weight;
        if (kGated) {
          const Vec multiplier = load(other + j, n);
          store(other_grad + j, scaled * value);
          value *= multiplier, slope *= multiplier;
        }
        store(z_grad + j, scaled * slope);
        store(h + j, value * row_weight);
        sum += incoming * value;
      });
      sums[(first_unit + group.first) / kUnitGroup] = reduce_sum(sum);
    });
  }
}

void HiddenSlab::widen_saved(Range rows, Range columns) const {
  for (int half = 0; half < ffn_.halves && saved_.is_16_bits(); ++half)
    copy(part_of(saved_, half).part(rows, columns), preactivations(half).part(rows, columns));
}

void HiddenSlab::restore_hidden() const {
  const Range rows{0, block_.rows.count}, columns{0, units_.count};
  widen_saved(rows, columns);
  with_activation(ffn_.activation,
                  [&](auto function) { activate<decltype(function)>(rows, columns); });
}

void HiddenSlab::backward(const Matrix& x, const Matrix& grad, const Matrix& group_sums,
                          float* b1_sums) const {
  if (!saved_) compute_preactivations(x, nullptr);
  const auto run = [&](Range rows, Range columns) {
    widen_saved(rows, columns);
    with_activation(ffn_.activation, [&](auto function) {
      differentiate<decltype(function)>(rows, columns, group_sums);
    });
    for (int half = 0; half < ffn_.halves && b1_sums; ++half)
      add_rows(preactivations(half).part(rows, columns), nullptr,
               b1_sums + ffn_.preactivations_of(units_, half).first + columns.first);
  };
  const Epilogue epilogue{std::cref(run), saved_ ? part_of(saved_, 0) : Matrix{}};
  const Matrix weight = matrix_of(ffn_.w2, block_.expert).columns_in(units_);
  multiply(Product::kInputGrad, grad, weight, {hidden()}, ffn_.dtype, &epilogue);
}

}  // namespace fk::FK_ISA::experts
