// Copying rows from tensors of any dtype into float32 scratch, and back.
#pragma once

#include "cpu/attention/team.h"
#include "cpu/blocks.h"

namespace fk::FK_ISA::attention {

// Some rows of a slice, in rising order. No `indices` means the first `count`.
struct RowSet {
  int64_t count;
  const int32_t* indices = nullptr;

  int64_t operator[](int64_t i) const { return indices ? indices[i] : i; }
};

// These rows, padded with zeros to whole vectors: in place where that can be, else in `scratch`.
Matrix read_rows(const Slice& from, RowSet rows, Scratch<float>& scratch, Team team = {});

// Row i of `from`, times `scale`, goes to row rows[i] of `to`, whose columns are dense. The other
// rows become 0. With `add`, it is added instead and the other rows stay.
void write_rows(Matrix from, float scale, RowSet rows, const Slice& to, bool add = false,
                Team team = {});

// to [from.columns, to.row_stride] = scale * the transpose of `from`, padded with zeros.
inline void read_transposed(const Slice& from, float scale, Matrix to) {
  if (padded(from.rows) < to.row_stride) std::fill_n(to.data, from.columns * to.row_stride, 0.f);
  read_block(from.transposed(), to.data, to.row_stride, scale);
}

// The reverse, into dense columns.
inline void write_transposed(Matrix from, float scale, const Slice& to) {
  write_block(from.data, from.row_stride, to.transposed(), scale);
}

}  // namespace fk::FK_ISA::attention
