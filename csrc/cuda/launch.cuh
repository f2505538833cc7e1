// Launching a kernel on the caller's stream.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/kernels.h"

namespace fk::cuda {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr unsigned kAllLanes = ~0u;

extern __shared__ int32_t shared_memory[];

cudaStream_t current_stream();

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int64_t shared_bytes,
            Arguments... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("the input needs over 2^31 CUDA blocks");
  // One fixed allowance, the most that every card from sm_80 on grants: threads cannot undercut
  // one another.
  if (shared_bytes > 48 * 1024)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 99 * 1024));
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = current_stream();
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__device__ inline int64_t thread_number() { return int64_t(blockIdx.x) * kThreads + threadIdx.x; }
__device__ inline int64_t thread_total() { return int64_t(gridDim.x) * kThreads; }

}  // namespace fk::cuda
