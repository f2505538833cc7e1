// The two ways to multiply. Each packs kDepth neighbours along the summed axis into a 32-bit word:
//   along(row, count)          the words of the first `count` elements of one row
//   across(row, next, count)   one word for each column of kDepth rows; `next` may be null
#pragma once

#include "cpu/product.h"

#ifdef __AVX512F__
#include <cpuid.h>
#endif

namespace fk::FK_ISA::experts {

struct Floats : FloatWords {
  static constexpr int kDepth = 1;

  template <class T>
  static FK_INLINE Vec along(const T* row, int64_t count) {
    return load(row, count);
  }
  template <class T>
  static FK_INLINE Vec across(const T* row, const T*, int64_t count) {
    return load(row, count);
  }
};

#ifdef __AVX512F__
// AVX512-BF16, in assembly so that no other code is compiled for it.
struct BFloat16Pairs {
  static constexpr int kDepth = 2;

  // AMD's processors run it at twice the rate of float32; Intel's gain nothing.
  static bool is_faster() {
    static const bool answer = [] {
      unsigned eax, ebx, ecx, edx;
      return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) &&
             (eax & bit_AVX512BF16);
    }();
    return answer;
  }

  template <class T>
  static FK_INLINE Vec along(const T* row, int64_t count) {
    if (std::is_same_v<T, BFloat16> && count >= 2 * kLanes)
      return load(reinterpret_cast<const float*>(row));  // its pairs are the words already
    return rounded(load(row, count), count > kLanes ? load(row + kLanes, count - kLanes) : Vec{});
  }
  template <class T>
  static FK_INLINE Vec across(const T* row, const T* next, int64_t count) {
    const IntVec interleaved = lane_numbers() * 0x10001 + (kLanes << 16);
    const Vec both = rounded(load(row, count), next ? load(next, count) : Vec{});
    return (Vec)_mm512_maskz_permutexvar_epi16(~0u, (__m512i)interleaved, (__m512i)both);
  }
  static FK_INLINE Vec broadcast(const float* word) { return _mm512_set1_ps(*word); }
  static FK_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

 private:
  static FK_INLINE Vec rounded(Vec first, Vec second) {
    Vec both;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(second), "v"(first));
    return both;
  }
};
#endif

}  // namespace fk::FK_ISA::experts
