// Blocks of tokens with a token in each lane.
#pragma once

#include "cpu/blocks.h"

namespace fk::FK_ISA {

// Up to kLanes tokens of a contiguous tensor [..., n], as n vectors with a lane for each token.
inline Slice token_lanes(In tensor, int64_t first, int64_t count) {
  const int64_t n = tensor.size[tensor.rank - 1], bytes = tensor.element_bytes();
  return {tensor.as<char>() + first * n * bytes, tensor.dtype, n, count, 1, n};
}
inline void read_lanes(In tensor, int64_t first, int64_t count, Vec* to) {
  read_block(token_lanes(tensor, first, count), reinterpret_cast<float*>(to), kLanes);
}
inline void write_lanes(const Vec* from, Out tensor, int64_t first, int64_t count) {
  write_block(reinterpret_cast<const float*>(from), kLanes, token_lanes(tensor, first, count));
}

// One column for each token of a contiguous float32 tensor [..., n]. The other lanes are 0.
FK_INLINE Vec gather_lanes(In tensor, int64_t first, int64_t count, IntVec columns) {
  const int64_t n = tensor.size[tensor.rank - 1];
  const float* const rows = tensor.as<float>() + first * n;
  Vec found{};
  for (int lane = 0; lane < count; ++lane) found[lane] = rows[lane * n + columns[lane]];
  return found;
}

}  // namespace fk::FK_ISA
