// Reading a boolean mask many channels at a time.
#pragma once

#include "cpu/simd.h"

namespace fk::FK_ISA::attention {

// Bit i is set if bytes[i] is, for the first min(count, 64) bytes.
FK_INLINE uint64_t mask_bits(const uint8_t* bytes, int64_t count) {
  count = std::min<int64_t>(count, 64);
#ifdef __AVX512F__
  const __m512i found = _mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, count), bytes);
  return _mm512_test_epi8_mask(found, found);
#else
  uint64_t bits = 0;
  int i = 0;
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
  for (uint64_t eight; i + 8 <= count; i += 8) {
    std::memcpy(&eight, bytes + i, 8);
    bits |= (eight * 0x0102040810204080ull >> 56) << i;  // gathers the low bit of each byte
  }
#endif
  for (; i < count; ++i) bits |= uint64_t{bytes[i]} << i;
  return bits;
#endif
}

}  // namespace fk::FK_ISA::attention
