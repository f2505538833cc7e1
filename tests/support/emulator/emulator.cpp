// The scheduler behind cuda_runtime.h, and the module that holds the emulated kernels.
#include <ucontext.h>

#include <map>
#include <numeric>
#include <random>

#include "binding.h"
#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, gridDim;

namespace fk {
void bind_cuda(py::module_& module);
namespace cuda {
int32_t shared_memory[25 * 1024];
}
}  // namespace fk

namespace emulator {
namespace {

constexpr int kMaxThreads = 256, kPoison = 0x7f;

enum class State { kAtBlockBarrier, kInWarpOperation, kDone };

struct Thread {
  ucontext_t context;
  State state;
  uint32_t brought;
  char stack[1 << 16];
};

Thread threads[kMaxThreads];
uint32_t exchanged[32];
ucontext_t scheduler;
std::function<void()> body;
std::map<void*, size_t> allowances;
std::mt19937 generator;
int launches = 0;

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

void pause(State state) {
  threads[threadIdx.x].state = state;
  swapcontext(&threads[threadIdx.x].context, &scheduler);
}

bool all_in(State state, int first, int count) {
  return std::all_of(threads + first, threads + first + count,
                     [&](const Thread& thread) { return thread.state == state; });
}

// One warp runs all the way to the block's next barrier before another starts.
void run_warp(int first) {
  do {
    for (int lane = 0; lane < 32; ++lane) exchanged[lane] = threads[first + lane].brought;
    for (const int lane : shuffled(32)) {
      threadIdx = first + lane;
      swapcontext(&scheduler, &threads[first + lane].context);
    }
  } while (all_in(State::kInWarpOperation, first, 32));
}

void run_block(int size, size_t shared_bytes) {
  char* const shared = reinterpret_cast<char*>(fk::cuda::shared_memory);
  std::memset(shared, kPoison, sizeof fk::cuda::shared_memory);
  for (Thread* thread = threads; thread < threads + size; ++thread) {
    if (!thread->context.uc_stack.ss_sp) getcontext(&thread->context);
    thread->context.uc_stack.ss_sp = thread->stack;
    thread->context.uc_stack.ss_size = sizeof thread->stack;
    makecontext(&thread->context, [] { body(), pause(State::kDone); }, 0);
  }
  do {
    for (const int warp : shuffled(size / 32)) run_warp(32 * warp);
  } while (all_in(State::kAtBlockBarrier, 0, size));
  if (!all_in(State::kDone, 0, size)) throw std::runtime_error("threads diverged at a barrier");
  if (std::any_of(shared + shared_bytes, shared + shared_bytes + 1024,
                  [](char c) { return c != kPoison; }))
    throw std::runtime_error("a write went past the block's shared memory");
}

}  // namespace

void allow_shared_bytes(void* kernel, size_t bytes) { allowances[kernel] = bytes; }

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel, std::function<void()> thread) {
  const size_t allowed = std::clamp<size_t>(allowances[kernel], 48 * 1024, 99 * 1024);
  if (config.gridDim.x == 0 || config.blockDim.x > kMaxThreads || config.dynamicSmemBytes > allowed)
    return cudaErrorInvalidValue;
  ++launches;
  body = thread;
  gridDim = config.gridDim;
  for (const int block : shuffled(gridDim.x)) {
    blockIdx = block;
    run_block(config.blockDim.x, config.dynamicSmemBytes);
  }
  return cudaSuccess;
}

const uint32_t* exchange(uint32_t value) {
  threads[threadIdx.x].brought = value;
  pause(State::kInWarpOperation);
  return exchanged;
}

}  // namespace emulator

void __syncthreads() { emulator::pause(emulator::State::kAtBlockBarrier); }

PYBIND11_MODULE(emulated_cuda, module) {
  fk::bind_cuda(module);
  module.def("launches", [] { return emulator::launches; });
}
