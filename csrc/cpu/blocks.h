// Moving blocks of a matrix of any float type and layout to and from float32 scratch.
#pragma once

#include "cpu/simd.h"
#include "cpu/slice.h"

namespace fk::FK_ISA {

// Copies the matrix, times `scale`, into rows `stride` apart, padded with zeros to whole vectors.
void read_block(const Slice& from, float* to, int64_t stride, float scale = 1);
// The reverse. It reads whole vectors.
void write_block(const float* from, int64_t stride, const Slice& to, float scale = 1);

}  // namespace fk::FK_ISA
