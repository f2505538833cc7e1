// Vectors of float32 in GCC's vector extensions, and their loads and stores in every element type.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/isa.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define FK_INLINE inline __attribute__((always_inline))

namespace fk::FK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));  // also what comparisons give
using UintVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(2 * kLanes)));

FK_INLINE Vec splat(float x) { return x - Vec{}; }

FK_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Both give b where either is NaN. Beside a constant, GCC would make two instructions of a `?:`.
#if defined(__AVX512F__)
FK_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FK_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
FK_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FK_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
FK_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FK_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif
FK_INLINE Vec abs(Vec x) { return (Vec)((UintVec)x & 0x7fffffffu); }

template <class Merge>
FK_INLINE float reduce(Vec x, Merge merge) {
#if defined(__AVX512F__)
  x = merge(x, __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  x = merge(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3, 12, 13, 14, 15, 8, 9, 10, 11));
  x = merge(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5, 10, 11, 8, 9, 14, 15, 12, 13));
  x = merge(x, __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8, 11, 10, 13, 12, 15, 14));
#elif defined(__AVX2__)
  x = merge(x, (Vec)_mm256_permute2f128_ps(x, x, 1));
  x = merge(x, (Vec)_mm256_permute_ps(x, 0x4e));
  x = merge(x, (Vec)_mm256_permute_ps(x, 0xb1));
#else
  x = merge(x, Vec{x[2], x[3], x[0], x[1]});
  x = merge(x, Vec{x[1], x[0], x[3], x[2]});
#endif
  return x[0];
}
FK_INLINE float reduce_sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return a + b; });
}
FK_INLINE float reduce_max(Vec x) {
  return reduce(x, [](Vec a, Vec b) { return max(a, b); });
}

FK_INLINE bool any(IntVec condition) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)condition);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)condition);
#else
  return condition[0] | condition[1] | condition[2] | condition[3];
#endif
}

FK_INLINE Vec widen(ShortVec bits, BFloat16) {
#if defined(__AVX512F__)
  return (Vec)((UintVec)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits) << 16);
#elif defined(__AVX2__)
  return (Vec)((UintVec)_mm256_cvtepu16_epi32((__m128i)bits) << 16);
#else
  return (Vec)(__builtin_convertvector(bits, UintVec) << 16);
#endif
}

FK_INLINE ShortVec narrow(Vec x, BFloat16) {
  const UintVec bits = (UintVec)x, nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : 0x7fc0u + UintVec{}, ShortVec);
}

FK_INLINE Vec widen(ShortVec bits, Half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  const UintVec wide = __builtin_convertvector(bits, UintVec), size = wide & 0x7fffu;
  const Vec subnormal = __builtin_convertvector((IntVec)size, Vec) * 0x1p-24f;
  const UintVec normal = (size << 13) + (112u << 23);
  const UintVec special = (size << 13) | 0x7f800000u;
  const UintVec plain = size < 0x400u ? (UintVec)subnormal : size < 0x7c00u ? normal : special;
  return (Vec)(plain | ((wide & 0x8000u) << 16));
#endif
}

FK_INLINE ShortVec narrow(Vec x, Half) {
#if defined(__AVX512F__)
  return (ShortVec)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (ShortVec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Vec size = abs(x);
  const UintVec bits = (UintVec)size;
  // Adding 0.5 rounds to a multiple of 2^-24, the spacing of float16's subnormals.
  const UintVec subnormal = (UintVec)(size + 0.5f) - (UintVec)splat(0.5f);
  const UintVec normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  const UintVec special = x == x ? 0x7c00u + UintVec{} : 0x7e00u + UintVec{};
  const UintVec plain = size < 0x1p-14f ? subnormal : size < 65520.f ? normal : special;
  return __builtin_convertvector(plain | (((UintVec)x >> 16) & 0x8000u), ShortVec);
#endif
}

FK_INLINE Vec load(const float* from) {
  Vec x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class T>
FK_INLINE Vec load(const T* from) {
  ShortVec bits;
  std::memcpy(&bits, from, sizeof bits);
  return widen(bits, T{});
}

FK_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

template <class T>
FK_INLINE void store(T* to, Vec x) {
  const ShortVec bits = narrow(x, T{});
  std::memcpy(to, &bits, sizeof bits);
}

// The first min(count, kLanes) elements, for count >= 0; the other lanes are 0.
template <class T>
FK_INLINE Vec load(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
#ifdef __AVX512F__
  const __mmask16 wanted = (1u << count) - 1;
  if constexpr (sizeof(T) == 4)
    return _mm512_maskz_loadu_ps(wanted, from);
  else
    return widen((ShortVec)_mm256_maskz_loadu_epi16(wanted, from), T{});
#else
#ifdef __AVX2__
  if constexpr (sizeof(T) == 4)
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < int(count)));
#endif
  T padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return load(padded);
#endif
}

template <class T>
FK_INLINE void store(T* to, Vec x, int64_t count) {
  if (count >= kLanes) return store(to, x);
#ifdef __AVX512F__
  const __mmask16 wanted = (1u << count) - 1;
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_ps(to, wanted, x);
  else
    _mm256_mask_storeu_epi16(to, wanted, (__m256i)narrow(x, T{}));
#else
  T padded[kLanes];
  store(padded, x);
  std::copy_n(padded, count, to);
#endif
}

// Calls body(start, count) for each vector of a row. All but the last call get a constant count.
template <class Body>
FK_INLINE void for_each_vector(int64_t length, Body&& body) {
  int64_t start = 0;
  for (; start + kLanes <= length; start += kLanes) body(start, int64_t{kLanes});
  if (start < length) body(start, length - start);
}

template <class From, class To>
FK_INLINE void convert(const From* from, To* to, int64_t length) {
  for_each_vector(length, [&](int64_t i, int64_t n) { store(to + i, load(from + i, n), n); });
}

FK_INLINE float to_float(float x) { return x; }

template <class T>
FK_INLINE float to_float(T x) {
  return widen(ShortVec{x.bits}, T{})[0];
}

}  // namespace fk::FK_ISA
