#include "cpu/experts/layout.h"

#include "cpu/product.h"

namespace fk::FK_ISA::experts {

Layout::Layout(In counts, In offsets, int64_t rows, int64_t block_rows) : rows(rows) {
  if (counts.dtype != DType::kInt64 || offsets.dtype != DType::kInt64 ||
      offsets.numel() < counts.numel())
    throw std::invalid_argument("plan must have int64 counts [E] and offsets [E + 1]");
  for (int64_t expert = 0, end = 0; expert < counts.numel(); ++expert) {
    const Range own{offsets.as<int64_t>()[expert], counts.as<int64_t>()[expert]};
    if (own.count == 0) continue;
    if (own.count < 0 || own.first < end || own.count > rows - own.first)
      throw std::invalid_argument(
          "plan must give the experts separate rows, in order, as fk.route does");
    for_each_part(own, even_part(own.count, block_rows, kTileRows), [&](Range part) {
      blocks.push_back({expert, part});
      tallest = std::max(tallest, part.count);
    });
    end = own.end();
    used_rows += own.count;
  }
}

std::vector<Segment> Layout::segments(int64_t shortest) const {
  const int64_t length = std::max({shortest, used_rows / kSegmentsWanted, kShortBlock});
  std::vector<Segment> found;
  for (int64_t first = 0, end = 0; first < int64_t(blocks.size()); first = end) {
    const int64_t expert = blocks[first].expert;
    while (end < int64_t(blocks.size()) && blocks[end].expert == expert) ++end;
    const auto rows_of = [&](Range run) {
      const int64_t start = blocks[run.first].rows.first;
      return Range{start, blocks[run.end() - 1].rows.end() - start};
    };
    const Range own{first, end - first};
    const int64_t parts = std::clamp<int64_t>(rows_of(own).count / length, 1, own.count);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t start = own.count * part / parts;
      const Range run{first + start, own.count * (part + 1) / parts - start};
      found.push_back({expert, run, rows_of(run)});
    }
  }
  return found;
}

void Layout::zero_unused(const Matrix& out) const {
  if (used_rows == rows) return;
  const int64_t count = blocks.size(), bytes = out.stride * out.element_bytes();
  parallel_for(count + 1, (rows - used_rows) * out.columns / (count + 1), [&](int64_t gap) {
    const int64_t first = gap > 0 ? blocks[gap - 1].rows.end() : 0;
    const int64_t end = gap < count ? blocks[gap].rows.first : rows;
    std::fill(out.data + first * bytes, out.data + end * bytes, 0);
  });
}

}  // namespace fk::FK_ISA::experts
