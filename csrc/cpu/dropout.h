// The dropout hash, as fusemoe_kernels/runtime/dropout.py defines it.
#pragma once

#include "cpu/simd.h"

namespace fk::FK_ISA {

class Dropout {
 public:
  // `seed` is None when nothing is dropped.
  Dropout(const Tensor& seed, double probability)
      : active(seed),
        scale(probability < 1 ? 1 / (1 - probability) : 0),
        seed_(seed ? *seed.as<uint64_t>() : 0),
        threshold_(probability * (1 << 24)) {}

  uint32_t row_key(uint64_t row) const {
    const uint64_t mixed = row ^ seed_;
    return scramble(scramble(uint32_t(mixed)) + uint32_t(mixed >> 32));
  }

  // Which of the columns first_column, first_column + 1, ... of that row are kept.
  FK_INLINE IntVec keep(uint32_t row_key, int64_t first_column) const {
    const UintVec steps = (UintVec)lane_numbers() * kStep;
    return (IntVec)(scramble(steps + (row_key + uint32_t(first_column) * kStep)) >> 8) >=
           threshold_;
  }

  // What those columns are multiplied by.
  FK_INLINE Vec factor(uint32_t row_key, int64_t first_column) const {
    if (!active) return splat(1);
    return keep(row_key, first_column) ? splat(scale) : Vec{};
  }

  const bool active;
  const float scale;  // for what is kept

 private:
  static constexpr uint32_t kStep = 0x9e3779b9u;

  template <class Bits>
  static FK_INLINE Bits scramble(Bits x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    return (x ^ (x >> 13)) * 0xc2b2ae35u;
  }

  const uint64_t seed_;
  const int32_t threshold_;
};

}  // namespace fk::FK_ISA
