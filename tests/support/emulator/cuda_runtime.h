// Enough of CUDA to run csrc/cuda on a CPU, compiled by an ordinary C++ compiler.
//
// Each thread of a block is a coroutine that runs until its next barrier or warp operation. Threads
// and blocks take their turns in shuffled order, so that a missing barrier shows in the result.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, gridDim;

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

void allow_shared_bytes(void* kernel, size_t bytes);
cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel, std::function<void()> thread);

// Waits for the whole warp, and returns the 32 values that its lanes brought.
const uint32_t* exchange(uint32_t value);

inline unsigned lane() { return threadIdx.x % 32; }

template <class T>
T from_lane(T value, unsigned source) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  std::memcpy(&value, exchange(bits) + source, 4);
  return value;
}

inline unsigned lanes_equal_to(uint32_t wanted, uint32_t own) {
  const uint32_t* values = exchange(own);
  unsigned mask = 0;
  for (int i = 0; i < 32; ++i) mask |= unsigned(values[i] == wanted) << i;
  return mask;
}

}  // namespace emulator

inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute, int bytes) {
  emulator::allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes);
  return cudaSuccess;
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               Arguments... arguments) {
  return emulator::run_grid(*config, reinterpret_cast<void*>(kernel),
                            [&] { kernel(arguments...); });
}

void __syncthreads();
inline void __syncwarp() { emulator::exchange(0); }
inline unsigned __ballot_sync(unsigned, bool vote) { return emulator::lanes_equal_to(1, vote); }
inline unsigned __match_any_sync(unsigned, int x) { return emulator::lanes_equal_to(x, x); }

template <class T>
T __shfl_sync(unsigned, T x, unsigned source) {
  return emulator::from_lane(x, source);
}
template <class T>
T __shfl_xor_sync(unsigned, T x, unsigned flip) {
  return emulator::from_lane(x, emulator::lane() ^ flip);
}
template <class T>
T __shfl_up_sync(unsigned, T x, unsigned step) {
  return emulator::from_lane(x, emulator::lane() - (emulator::lane() < step ? 0 : step));
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline void atomicAdd(int32_t* to, int32_t x) { *to += x; }
using std::min;
