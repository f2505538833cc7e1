#include "cpu/experts/ffn.h"
#include "cpu/experts/grouped.h"
#include "cpu/experts/kernels.h"
#include "cpu/routing/kernels.h"

namespace fk::FK_ISA::experts {
namespace {

struct Forward {
  const Ffn& ffn;
  Biases b2;
  const Matrix x, saved, y;  // by row; `saved` has no rows if nothing is kept

  void hidden_units(HiddenTile& tile, const Block& block, Range units, const Matrix& rows) const {
    tile.move_to(block, units);
    tile.compute(rows);
    if (saved.rows > 0) tile.save(saved);
    tile.activate();
  }

  void fused() const {
    struct Scratch {
      HiddenTile tile;
      Tile x, y;
    };
    const int64_t tallest = ffn.layout.tallest;
    const auto make_scratch = [&] {
      return Scratch{{ffn, false}, {tallest, ffn.width}, {tallest, ffn.out_width}};
    };
    parallel_tasks(ffn.layout.blocks.size(), make_scratch, [&](int64_t task, Scratch& scratch) {
      const Block& block = ffn.layout.blocks[task];
      const Matrix rows = scratch.x.shaped(block.rows.count, ffn.width);
      const Result result{scratch.y.shaped(block.rows.count, ffn.out_width), false,
                          y.rows_in(block.rows), matrix_of(b2, block.expert)};
      copy(x.rows_in(block.rows), rows);
      for_each_part({0, ffn.hidden}, ffn.tile_units, [&](Range units) {
        hidden_units(scratch.tile, block, units, rows);
        multiply(Product::kOutput, scratch.tile.hidden(),
                 matrix_of(ffn.w2, block.expert).columns_in(units),
                 result.for_term(units, ffn.hidden), ffn.dtype);
      });
    });
  }

  void staged() const {
    const Temporary hidden({ffn.layout.rows, ffn.hidden}, ffn.dtype);
    const std::vector<Piece> pieces = share_out(ffn.layout.blocks, ffn.hidden, kUnitGroup);
    const auto make_tile = [&] { return HiddenTile(ffn, false); };
    parallel_tasks(pieces.size(), make_tile, [&](int64_t task, HiddenTile& tile) {
      const Block& block = ffn.layout.blocks[pieces[task].owner];
      for_each_part(pieces[task].columns, ffn.tile_units, [&](Range units) {
        hidden_units(tile, block, units, x.rows_in(block.rows));
        copy(tile.hidden(), matrix_of(hidden).rows_in(block.rows).columns_in(units));
      });
    });
    multiply_rows(ffn.layout, Product::kOutput, matrix_of(hidden), ffn.w2, b2, y, ffn.dtype);
  }
};

}  // namespace

}  // namespace fk::FK_ISA::experts

namespace fk::FK_ISA {

using namespace experts;

void ffn_forward(In x, In weights, Weights w1, Biases b1, Weights w2, Biases b2, In slots,
                 In counts, In offsets, In choices, In seed, double dropout_p,
                 const std::string& activation, Implied, Implied, Out out, Out preactivations) {
  const Waves waves({slots, counts, offsets, choices}, shortest_segment(w1, w2));
  const Temporary y({waves.most_rows(), out.size[1]}, out.dtype);
  const Matrix saved = matrix_of(preactivations);
  for (int64_t number = 0; number < waves.count(); ++number) {
    const Wave wave = waves[number];
    const Ffn ffn(wave, x, weights, w1, b1, w2, seed, dropout_p, activation, out.dtype);
    const Forward pass{ffn, b2, ffn.gathered(x), wave.rows_of(saved), matrix_of(y)};
    ffn.fuses(ffn.layout.tallest) ? pass.fused() : pass.staged();
    sum_choices(y, wave.part_of(weights), wave.plan.slots, wave.part_of(out));
  }
  if (saved.rows > 0) waves.whole.zero_unused(saved);
}

}  // namespace fk::FK_ISA
