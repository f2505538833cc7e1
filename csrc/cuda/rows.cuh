// Rows as packs of up to 16 bytes, and the teams of threads that share one row.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <initializer_list>

#include "cuda/launch.cuh"

namespace fk::cuda {

__device__ inline float widen(float x) { return x; }
__device__ inline float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
__device__ inline float widen(BFloat16 x) { return __bfloat162float(__ushort_as_bfloat16(x.bits)); }

__device__ inline void assign(float& to, float x) { to = x; }
__device__ inline void assign(Half& to, float x) { to.bits = __half_as_ushort(__float2half_rn(x)); }
__device__ inline void assign(BFloat16& to, float x) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  static constexpr int kSize = N;
  using Floats = Pack<float, N>;

  T elements[N];

  __device__ float operator[](int i) const { return widen(elements[i]); }
  __device__ void set(int i, float x) { assign(elements[i], x); }
};

// Calls body with a Pack of the first tensor's type: 16 bytes if every row is aligned to that, and
// otherwise one element.
template <class Body>
void with_pack_type(std::initializer_list<Tensor> tensors, Body&& body) {
  with_float_type(tensors.begin()->dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWide = 16 / sizeof(T);
    const bool aligned = std::all_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) {
      return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.size[1] % kWide == 0;
    });
    if (aligned)
      body(Pack<T, kWide>{});
    else
      body(Pack<T, 1>{});
  });
}

struct Routes {
  const int64_t* slots;            // [T, k]
  int64_t tokens, k, rows, packs;  // packs in a row

  // The row of a choice, or -1. Choices past the last have none.
  __device__ int64_t row_of(int64_t choice) const {
    const int64_t row = choice < tokens * k ? slots[choice] : -1;
    return within(row, rows) ? row : -1;
  }

  // Blocks with a thread for each pack of each token.
  int64_t token_blocks() const { return ceil_div(tokens * packs, kThreads); }

  // Blocks for a kernel that also calls zero_unused_rows.
  int64_t and_row_blocks(int64_t blocks) const {
    return std::max(blocks, ceil_div(rows, kThreads));
  }
};

template <class P>
Routes routes_of(In slots, In rows) {
  return {slots.as<int64_t>(), slots.size[0], slots.size[1], rows.size[0], rows.size[1] / P::kSize};
}

// Each thread looks at one row, and its warp clears those that their choice does not claim.
template <class P>
__device__ void zero_unused_rows(const Routes& routes, const int64_t* choices, P* rows) {
  const int64_t own = thread_number(), lane = threadIdx.x % 32;
  const int64_t choice = own < routes.rows ? choices[own] : -1;
  const bool claimed = choice >= 0 && routes.row_of(choice) == own;
  unsigned unused = __ballot_sync(kAllLanes, own < routes.rows && !claimed);
  for (; unused; unused &= unused - 1) {
    const int64_t row = own - lane + __ffs(unused) - 1;
    for (int64_t pack = lane; pack < routes.packs; pack += 32)
      rows[row * routes.packs + pack] = P{};
  }
}

// The threads that share one choice: a power of two, up to a whole block.
struct Team {
  static constexpr int kSharedBytes = kWarps * sizeof(float);

  int size = 1;

  explicit Team(const Routes& routes) {
    while (size < kThreads && size * (size < 32 ? 1 : 4) < routes.packs) size *= 2;
  }

  int64_t blocks(const Routes& routes) const {
    return ceil_div(routes.tokens * routes.k * size, kThreads);
  }

  __device__ int64_t choice() const { return thread_number() >> (__ffs(size) - 1); }
  __device__ int member() const { return threadIdx.x & (size - 1); }

  // Every thread of the block must call this, and each gets its team's result.
  template <class Merge>
  __device__ float reduce(float x, Merge merge) const {
    for (int step = min(size, 32) / 2; step > 0; step /= 2)
      x = merge(x, __shfl_xor_sync(kAllLanes, x, step));
    if (size <= 32) return x;
    float* const of_warps = reinterpret_cast<float*>(shared_memory);
    const int first_warp = (threadIdx.x - member()) / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warps[first_warp];
    for (int w = 1; w < size / 32; ++w) x = merge(x, of_warps[first_warp + w]);
    return x;
  }
  __device__ float sum(float x) const {
    return reduce(x, [](float a, float b) { return a + b; });
  }
};

}  // namespace fk::cuda
