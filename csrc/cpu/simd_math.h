// Elementary functions on vectors, to within two units in the last place. NaN stays NaN.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace fk::FK_ISA {

// ln 2 in two parts, the first short enough that its product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Gives 0 where the result would be subnormal, since those are slow on many processors.
FK_INLINE Vec exp(Vec x) {
  constexpr float kLowest = -87.3f, kRounder = 0x1.8p23f;
  const Vec clamped = min(splat(89.f), max(splat(kLowest), x));
  const Vec shifted = clamped * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r = clamped - n * kLn2High - n * kLn2Low;
  Vec series = r * (1.f / 5040) + 1.f / 720;
  for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * r + term;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLowest), _CMP_NLT_UQ), series, n);
#else
  // 2^n in two factors, since n reaches 128.
  const IntVec whole = (IntVec)((UintVec)shifted - (UintVec)splat(kRounder)), half = whole >> 1;
  const Vec first = (Vec)(((UintVec)half + 127u) << 23);
  const Vec second = (Vec)(((UintVec)whole - (UintVec)half + 127u) << 23);
  return x < kLowest ? Vec{} : series * first * second;
#endif
}

FK_INLINE Vec log(Vec x) {
  const IntVec tiny = x < 0x1p-126f;
  // x = 2^n * m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const UintVec bits = (UintVec)(tiny ? x * 0x1p24f : x);
  const IntVec exponent = (IntVec)(bits - 0x3f3504f3u) >> 23;
  const Vec m = (Vec)(bits - ((UintVec)exponent << 23));
  const Vec n = __builtin_convertvector(exponent - (tiny & 24), Vec);
  const Vec s = (m - 1.f) / (m + 1.f), square = s * s;
  Vec series = square * (2.f / 9) + 2.f / 7;
  for (const float term : {2.f / 5, 2.f / 3, 2.f}) series = series * square + term;
  const Vec finite = n * kLn2High + (s * series + n * kLn2Low);
  const Vec positive = x < kInfinity ? finite : x;
  return x > 0.f ? positive : x == 0.f ? splat(-kInfinity) : splat(NAN);
}

FK_INLINE Vec sqrt(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace fk::FK_ISA
