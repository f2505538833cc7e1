// Threads, and the scratch memory that each of them works in.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <new>

#include "cpu/isa.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fk {

// The first touch of fresh memory costs more than most kernels, and far less with huge pages.
static inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const int64_t address = reinterpret_cast<intptr_t>(data);
  const int64_t first = round_up(address, kHugePage),
                end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fk

#ifdef FK_ISA
namespace fk::FK_ISA {

// Uninitialised memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : memory_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
    prefer_huge_pages(data(), count * sizeof(T));
  }
  T* data() const { return memory_.get(); }
  T& operator[](int64_t i) const { return data()[i]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* memory) const { ::operator delete(memory, kAlignment); }
  };
  std::unique_ptr<T, Free> memory_;
};

// Runs body(task, scratch) for each task in [0, tasks), with one make_scratch() for each thread.
// Threads take tasks as they come free, so a result must not depend on which thread ran a task.
template <class MakeScratch, class Body>
void parallel_tasks(int64_t tasks, MakeScratch&& make_scratch, Body&& body) {
  if (tasks <= 0) return;
  std::atomic<int64_t> next{0};
  const auto work = [&] {
    int64_t task = next++;
    if (task >= tasks) return;
    auto scratch = make_scratch();
    for (; task < tasks; task = next++) body(task, scratch);
  };
  // One thread must stay out of OpenMP: its pool does not survive a fork into a DataLoader worker.
  const int threads = thread_count;
  if (threads <= 1 || tasks == 1) return work();

  // Always the whole team, since libgomp ends the threads that a smaller one leaves out.
  std::exception_ptr failure;
#pragma omp parallel num_threads(threads)
  try {
    work();
  } catch (...) {
#pragma omp critical
    failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_tasks(int64_t tasks, Body&& body) {
  parallel_tasks(tasks, [] { return 0; }, [&](int64_t task, int) { body(task); });
}

// Runs body(i) for each i in [0, count), in runs long enough to be worth a thread's while.
// `cost` is about how many elements one call touches.
template <class Body>
void parallel_for(int64_t count, int64_t cost, Body&& body) {
  const int64_t run = ceil_div(1 << 15, std::max<int64_t>(cost, 1));
  parallel_tasks(ceil_div(count, run), [&](int64_t task) {
    for (int64_t i = task * run, end = std::min(count, i + run); i < end; ++i) body(i);
  });
}

}  // namespace fk::FK_ISA
#endif
