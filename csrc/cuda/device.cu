#include "cuda/launch.cuh"

namespace fk::cuda {
namespace {

thread_local cudaStream_t stream_in_use;

__global__ void empty_kernel() {}

}  // namespace

cudaStream_t current_stream() { return stream_in_use; }

// The device is torch's current one already, but an autograd thread may have no context bound yet.
void use_stream(int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  stream_in_use = reinterpret_cast<cudaStream_t>(stream);
}

std::string probe(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, empty_kernel);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace fk::cuda
