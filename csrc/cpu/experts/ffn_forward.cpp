#include "cpu/experts/ffn.h"
#include "cpu/experts/grouped.h"
#include "cpu/experts/kernels.h"
#include "cpu/routing/kernels.h"

namespace fk::FK_ISA::experts {
namespace {

struct Forward {
  const Ffn& ffn;
  Biases b2;
  const Matrix x, saved, y;  // by row; `saved` is absent if nothing is kept

  void fused() const {
    struct Scratch {
      HiddenSlab slab;
      ScratchMatrix x, y;
    };
    const int64_t tallest = ffn.layout.tallest;
    const auto make_scratch = [&] {
      return Scratch{{ffn, saved, false}, {tallest, ffn.width}, {tallest, ffn.out_width}};
    };
    parallel_tasks(ffn.layout.blocks.size(), make_scratch, [&](int64_t task, Scratch& scratch) {
      const Block& block = ffn.layout.blocks[task];
      const Matrix rows = scratch.x.shaped(block.rows.count, ffn.width);
      const Result result{scratch.y.shaped(block.rows.count, ffn.out_width), false,
                          y.rows_in(block.rows), matrix_of(b2, block.expert)};
      copy(x.rows_in(block.rows), rows);
      for_each_part({0, ffn.hidden}, ffn.slab_units, [&](Range units) {
        scratch.slab.move_to(block, units);
        scratch.slab.forward(rows);
        multiply(Product::kOutput, scratch.slab.hidden(),
                 matrix_of(ffn.w2, block.expert).columns_in(units),
                 result.for_term(units, ffn.hidden), ffn.dtype);
      });
    });
  }

  void staged() const {
    const Temporary hidden({ffn.layout.rows, ffn.hidden}, ffn.dtype);
    const std::vector<Piece> pieces = share_out(ffn.layout.blocks, ffn.hidden, kUnitGroup);
    const auto make_scratch = [&] { return HiddenSlab(ffn, saved, false); };
    parallel_tasks(pieces.size(), make_scratch, [&](int64_t task, HiddenSlab& slab) {
      const Block& block = ffn.layout.blocks[pieces[task].owner];
      for_each_part(pieces[task].columns, ffn.slab_units, [&](Range units) {
        slab.move_to(block, units);
        slab.forward(x.rows_in(block.rows));
        copy(slab.hidden(), matrix_of(hidden).rows_in(block.rows).columns_in(units));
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
  const TokenChunks chunks({slots, counts, offsets, choices}, shortest_segment(w1, w2));
  const Temporary y({chunks.most_rows(), out.size[1]}, out.dtype);
  const Matrix saved = preactivations.size[0] > 0 ? matrix_of(preactivations) : Matrix{};
  for (int64_t number = 0; number < chunks.count(); ++number) {
    const TokenChunk chunk = chunks[number];
    const Ffn ffn(chunk, x, weights, w1, b1, w2, seed, dropout_p, activation, out.dtype);
    const Forward pass{ffn, b2, ffn.gathered(x), chunk.rows_of(saved), matrix_of(y)};
    ffn.fuses(ffn.layout.tallest) ? pass.fused() : pass.staged();
    sum_choices(y, chunk.part_of(weights), chunk.plan.slots, chunk.part_of(out));
  }
  if (saved) chunks.zero_unused(saved);
}

}  // namespace fk::FK_ISA
