#include "cpu/experts/expert_sums.h"

#ifdef __linux__
#include <unistd.h>
#endif

namespace fk::FK_ISA::experts {
namespace {

// Hands the whole pages of a large range back to the system, which reads them as zeros from then
// on without ever clearing them. Returns the offsets of those that it dealt with.
Range discard_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef __linux__
  if (bytes >= 8 << 20) {
    const int64_t page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<intptr_t>(data);
    const int64_t first = round_up(address, page) - address;
    const Range pages{first, (bytes - first) / page * page};
    // Shared memory would keep its contents, so check on a byte that is not 0.
    volatile char* const witness = data + first;
    *witness = 1;
    if (madvise(data + first, pages.count, MADV_DONTNEED) == 0 && *witness == 0) return pages;
  }
#endif
  return {0, 0};
}

// Zeroes these ranges of bytes.
void zero(char* data, const std::vector<Range>& ranges) {
  constexpr int64_t kStretch = 2 << 20;
  std::vector<Range> stretches;
  int64_t bytes = 0;
  for (const Range range : ranges) {
    const Range done = discard_pages(data + range.first, range.count);
    std::fill_n(data + range.first, done.first, 0);
    const Range left{range.first + done.end(), range.count - done.end()};
    for_each_part(left, kStretch, [&](Range part) { stretches.push_back(part); });
    bytes += left.count;
  }
  const int64_t count = stretches.size();
  parallel_for(count, bytes / 4 / std::max<int64_t>(count, 1),
               [&](int64_t i) { std::fill_n(data + stretches[i].first, stretches[i].count, 0); });
}

}  // namespace

ExpertSums::ExpertSums(Out grad, const std::vector<Segment>& segments)
    : grad_(grad), segments_(segments), size_(*this ? grad.numel() / grad.size[0] : 0) {
  const int64_t count = segments.size();
  int64_t partials = 0;
  for (int64_t i = 0; i < count; ++i) {
    const bool shares = (i > 0 && segments[i - 1].expert == segments[i].expert) ||
                        (i + 1 < count && segments[i + 1].expert == segments[i].expert);
    partial_numbers_.push_back(shares || grad.rank == 2 ? partials++ : -1);
  }
  partials_ = Buffer<float>(partials * size_);
  if (grad.rank == 2) std::fill_n(partials_.data(), partials * size_, 0.f);
}

Matrix ExpertSums::of_segment(int64_t segment) const {
  if (!*this) return {};
  const int64_t number = partial_numbers_[segment], columns = grad_.size[grad_.rank - 1];
  if (number < 0) return matrix_of(grad_, segments_[segment].expert);
  char* const data = reinterpret_cast<char*>(&partials_[number * size_]);
  return {data, DType::kFloat32, size_ / columns, columns, columns};
}

void ExpertSums::finish() const {
  if (!*this) return;
  const int64_t bytes = size_ * grad_.element_bytes();
  std::vector<Range> idle;  // in bytes
  const auto note_idle = [&](int64_t first, int64_t end) {
    if (first < end) idle.push_back({first * bytes, (end - first) * bytes});
  };
  std::vector<std::pair<int64_t, Range>> shared;  // experts, and their partials
  int64_t next_expert = 0;
  for (size_t i = 0; i < segments_.size(); ++i) {
    const int64_t expert = segments_[i].expert;
    if (expert < next_expert) {
      ++shared.back().second.count;
      continue;
    }
    note_idle(next_expert, expert);
    next_expert = expert + 1;
    if (partial_numbers_[i] >= 0) shared.push_back({expert, {partial_numbers_[i], 1}});
  }
  note_idle(next_expert, grad_.size[0]);
  zero(grad_.as<char>(), idle);

  constexpr int64_t kStretch = 4096;
  const int64_t stretches = ceil_div(size_, kStretch);
  with_float_type(grad_.dtype, [&](auto type) {
    parallel_for(shared.size() * stretches, std::min(size_, kStretch), [&](int64_t task) {
      const auto [expert, numbers] = shared[task / stretches];
      const int64_t first = task % stretches * kStretch, count = numbers.count, size = size_;
      const float* const partials = &partials_[numbers.first * size + first];
      auto* const out = grad_.as<decltype(type)>() + expert * size + first;
      for_each_vector(std::min(kStretch, size - first), [&](int64_t j, int64_t n) {
        Vec total{};
        for (int64_t i = 0; i < count; ++i) total += load(partials + i * size + j, n);
        store(out + j, total, n);
      });
    });
  });
}

}  // namespace fk::FK_ISA::experts
