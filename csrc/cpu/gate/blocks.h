// Moving blocks of a matrix of any float type and layout to and from float32 scratch.
#pragma once

#include "cpu/simd.h"
#include "cpu/slice.h"

namespace fk::FK_ISA {

// Copies the matrix into rows `stride` apart, each padded with zeros to whole vectors.
void read_block(const Slice& from, float* to, int64_t stride);
// The reverse. It reads whole vectors.
void write_block(const float* from, int64_t stride, const Slice& to);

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

}  // namespace fk::FK_ISA
