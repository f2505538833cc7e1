#include "cpu/attention/rows.h"

namespace fk::FK_ISA::attention {
namespace {

template <class T>
FK_INLINE Vec load_strided(const T* from, int64_t stride, int64_t count) {
  if (stride == 1) return load(from, count);
  T gathered[kLanes] = {};
  for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) gathered[i] = from[i * stride];
  return load(gathered);
}

// Starts to bring the first of these rows into the cache, for a use that would wait for each.
void prefetch_rows(const Slice& from, RowSet rows) {
  constexpr int64_t kLine = 64, kMostBytes = 1 << 17;
  const int64_t bytes = from.columns * from.element_bytes();
  for (int64_t i = 0; i < rows.count && i * bytes < kMostBytes; ++i) {
    const char* const row = static_cast<char*>(from.some_rows(rows[i], 1).data);
    for (int64_t j = 0; j < bytes; j += kLine) __builtin_prefetch(row + j, 0, 2);
  }
}

void copy_rows(const Slice& from, RowSet rows, const Range own, Matrix to) {
  const int64_t columns = from.columns, stride = from.column_stride;
  with_float_type(from.dtype, [&](auto type) {
    for (int64_t i = own.first; i < own.end; ++i) {
      const auto* const row = static_cast<decltype(type)*>(from.data) + rows[i] * from.row_stride;
      float* const copy = to.row(i);
      for_each_vector(columns, [&](int64_t j, int64_t n) {
        store(copy + j, load_strided(row + j * stride, stride, n));
      });
    }
  });
}

// Each part also clears the rows before its own, and the last one those after them.
void write_part(Matrix from, float scale, RowSet rows, const Range own, const Slice& to, bool add) {
  with_float_type(to.dtype, [&, scale, add](auto type) {
    using T = decltype(type);
    T* const data = static_cast<T*>(to.data);
    const int64_t columns = to.columns, stride = to.row_stride;
    const auto clear = [&](int64_t first, int64_t end) {
      if (add || first == end) return;
      if (stride == columns)
        std::memset(data + first * stride, 0, (end - first) * columns * sizeof(T));
      else
        for (T* row = data + first * stride; first < end; row = data + ++first * stride)
          for_each_vector(columns, [&](int64_t j, int64_t n) { store(row + j, Vec{}, n); });
    };
    int64_t unwritten = own.first > 0 ? rows[own.first - 1] + 1 : 0;
    for (int64_t i = own.first; i < own.end; ++i) {
      clear(unwritten, rows[i]);
      unwritten = rows[i] + 1;
      T* const row = data + rows[i] * stride;
      const float* const source = from.row(i);
      for_each_vector(columns, [&](int64_t j, int64_t n) {
        const Vec x = load(source + j) * scale;
        store(row + j, add ? load(row + j, n) + x : x, n);
      });
    }
    if (own.end == rows.count) clear(unwritten, to.rows);
  });
}

}  // namespace

Matrix read_rows(const Slice& from, RowSet rows, Scratch<float>& scratch, Team team) {
  const int64_t columns = from.columns, stride = from.column_stride;
  const bool adjacent = rows.count > 0 && rows[rows.count - 1] - rows[0] == rows.count - 1;
  if (adjacent && from.dtype == DType::kFloat32 && stride == 1 && columns % kLanes == 0) {
    prefetch_rows(from, rows);
    return {static_cast<float*>(from.data) + rows[0] * from.row_stride, from.row_stride};
  }

  const Matrix to{scratch.reserve(rows.count * padded(columns)), padded(columns)};
  team.share(rows.count, [&](const Range& own) { copy_rows(from, rows, own, to); });
  return to;
}

void write_rows(Matrix from, float scale, RowSet rows, const Slice& to, bool add, Team team) {
  team.share(rows.count, [&](const Range& own) { write_part(from, scale, rows, own, to, add); });
}

}  // namespace fk::FK_ISA::attention
