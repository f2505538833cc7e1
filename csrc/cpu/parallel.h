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
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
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
  // Aligned by hand, since an aligned allocation takes several times as long as a plain one.
  explicit Buffer(int64_t count) {
    if (count == 0) return;
    size_t bytes = count * sizeof(T), room = bytes + kLine - 1;
    memory_.reset(new char[room]);
    void* start = memory_.get();
    data_ = static_cast<T*>(std::align(kLine, bytes, start, room));
#ifdef __SANITIZE_ADDRESS__
    ASAN_POISON_MEMORY_REGION(data_ + count, room - bytes);
#endif
    prefer_huge_pages(data_, bytes);
  }
  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  static constexpr size_t kLine = 64;
  alignas(kLine) static inline char nothing_[1];
  std::unique_ptr<char[]> memory_;
  T* data_ = reinterpret_cast<T*>(nothing_);
};

enum class Order {
  // Each thread starts on a stretch of its own, as in torch's kernels, and then helps the others.
  // It so tends to find in its cache what it wrote in the call before.
  kByStretch,
  kAsListed,
};

// Runs body(task, scratch) for each task in [0, tasks), with one make_scratch() for each thread.
// Threads take tasks as they come free, so a result must not depend on which thread ran a task.
template <Order kOrder = Order::kByStretch, class MakeScratch, class Body>
void parallel_tasks(int64_t tasks, MakeScratch&& make_scratch, Body&& body) {
  if (tasks <= 0) return;
  const int threads = tasks == 1 ? 1 : thread_count;
  const int stretches = kOrder == Order::kAsListed ? 1 : std::min<int64_t>(threads, tasks);
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const Buffer<Stretch> all(stretches);
  for (int i = 0; i < stretches; ++i)
    new (&all[i]) Stretch{{tasks * i / stretches}, tasks * (i + 1) / stretches};

  const auto work = [&](int thread) {
    int turn = 0;
    const auto take = [&]() -> int64_t {
      for (; turn < stretches; ++turn) {
        Stretch& stretch = all[(thread + turn) % stretches];
        if (stretch.next.load(std::memory_order_relaxed) >= stretch.end) continue;
        if (const int64_t task = stretch.next++; task < stretch.end) return task;
      }
      return -1;
    };
    int64_t task = take();
    if (task < 0) return;
    auto scratch = make_scratch();
    for (; task >= 0; task = take()) body(task, scratch);
  };
  // One thread must stay out of OpenMP: its pool does not survive a fork into a DataLoader worker.
  if (threads <= 1) return work(0);

  // Always the whole team, since libgomp ends the threads that a smaller one leaves out.
  std::exception_ptr failure;
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int thread = 0; thread < threads; ++thread) {
    try {
      work(thread);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

template <class Body>
void parallel_tasks(int64_t tasks, Body&& body) {
  parallel_tasks(
      tasks, [] { return 0; }, [&](int64_t task, int) { body(task); });
}

// Runs body(i, scratch) for each i in [0, count), in runs long enough to be worth a thread's while.
// `cost` is about how many elements one call touches.
template <class MakeScratch, class Body>
void parallel_for(int64_t count, int64_t cost, MakeScratch&& make_scratch, Body&& body) {
  const int64_t run = ceil_div(1 << 15, std::max<int64_t>(cost, 1));
  parallel_tasks(ceil_div(count, run), make_scratch, [&](int64_t task, auto& scratch) {
    for (int64_t i = task * run, end = std::min(count, i + run); i < end; ++i) body(i, scratch);
  });
}

template <class Body>
void parallel_for(int64_t count, int64_t cost, Body&& body) {
  parallel_for(
      count, cost, [] { return 0; }, [&](int64_t i, int) { body(i); });
}

}  // namespace fk::FK_ISA
#endif
