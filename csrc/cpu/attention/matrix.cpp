#include "cpu/attention/matrix.h"

#include "cpu/shuffles.h"

namespace fk::FK_ISA::attention {
namespace {

// One block of a product, held in registers. Rows past the end repeat the last and are not stored.
template <int kRows, int kVectors>
FK_INLINE void multiply_block(int64_t rows, int64_t inner, Matrix a, Matrix b, Matrix c, bool add) {
  const float* left[kRows];
  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    left[i] = a.row(std::min<int64_t>(i, rows - 1));
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[i][v] = Vec{};
  }
  for (int64_t k = 0; k < inner; ++k) {
    Vec right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b.row(k) + v * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vec factor = splat(left[i][k * a.column_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] += factor * right[v];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    if (i >= rows) break;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* const to = c.row(i) + v * kLanes;
      store(to, add ? load(to) + sums[i][v] : sums[i][v]);
    }
  }
}

template <int kVectors>
void multiply_panel(int64_t rows, int64_t inner, Matrix a, Matrix b, Matrix c, bool add) {
  constexpr int kRows = std::min(8, kRegisters * 3 / 4 / kVectors);
  for (; rows > kRows / 2; rows -= kRows) {
    multiply_block<kRows, kVectors>(rows, inner, a, b, c, add);
    if (rows <= kRows) return;
    a.data = a.row(kRows);
    c.data = c.row(kRows);
  }
  if (rows > 0) multiply_block<kRows / 2, kVectors>(rows, inner, a, b, c, add);
}

template <class T>
FK_INLINE Vec load_strided(const T* from, int64_t stride, int64_t count) {
  if (stride == 1) return load(from, count);
  T gathered[kLanes] = {};
  for (int64_t i = 0; i < std::min<int64_t>(count, kLanes); ++i) gathered[i] = from[i * stride];
  return load(gathered);
}

}  // namespace

void multiply(int64_t rows, int64_t inner, int64_t columns, Matrix a, Matrix b, Matrix c,
              bool add) {
  constexpr int kWidest = kRegisters / 8;
  constexpr decltype(&multiply_panel<1>) kPanels[] = {multiply_panel<1>, multiply_panel<2>,
                                                      multiply_panel<std::min(3, kWidest)>,
                                                      multiply_panel<kWidest>};
  for (int64_t k = 0; k == 0 || k < inner; k += kSumBlock) {
    const Matrix left{a.data + k * a.column_stride, a.row_stride, a.column_stride};
    for (int64_t j = 0; j < columns; j += kWidest * kLanes) {
      const int64_t vectors = std::min<int64_t>(kWidest, ceil_div(columns - j, kLanes));
      kPanels[vectors - 1](rows, std::min(kSumBlock, inner - k), left, {b.row(k) + j, b.row_stride},
                           {c.data + j, c.row_stride}, add || k > 0);
    }
  }
}

Matrix read_rows(const Slice& from, RowSet rows, Scratch<float>& scratch) {
  const int64_t columns = from.columns, stride = from.column_stride;
  const bool adjacent = rows.count > 0 && rows[rows.count - 1] - rows[0] == rows.count - 1;
  if (adjacent && from.dtype == DType::kFloat32 && stride == 1 && columns % kLanes == 0) {
    prefetch_rows(from, rows);
    return {static_cast<float*>(from.data) + rows[0] * from.row_stride, from.row_stride};
  }

  const Matrix to{scratch.reserve(rows.count * padded(columns)), padded(columns)};
  with_float_type(from.dtype, [&](auto type) {
    for (int64_t i = 0; i < rows.count; ++i) {
      const auto* const row = static_cast<decltype(type)*>(from.data) + rows[i] * from.row_stride;
      float* const copy = to.row(i);
      for_each_vector(columns, [&](int64_t j, int64_t n) {
        store(copy + j, load_strided(row + j * stride, stride, n));
      });
    }
  });
  return to;
}

void prefetch_rows(const Slice& from, RowSet rows) {
  constexpr int64_t kLine = 64, kMostBytes = 1 << 17;
  const int64_t bytes = from.columns * from.element_bytes();
  if (from.column_stride != 1) return;
  for (int64_t i = 0; i < rows.count && i * bytes < kMostBytes; ++i) {
    const char* const row = static_cast<char*>(from.some_rows(rows[i], 1).data);
    for (int64_t j = 0; j < bytes; j += kLine) __builtin_prefetch(row + j, 0, 2);
  }
}

void write_rows(Matrix from, float scale, RowSet rows, const Slice& to, bool add) {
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
    int64_t unwritten = 0;
    for (int64_t i = 0; i < rows.count; ++i) {
      clear(unwritten, rows[i]);
      unwritten = rows[i] + 1;
      T* const row = data + rows[i] * stride;
      const float* const source = from.row(i);
      for_each_vector(columns, [&](int64_t j, int64_t n) {
        const Vec x = load(source + j) * scale;
        store(row + j, add ? load(row + j, n) + x : x, n);
      });
    }
    clear(unwritten, to.rows);
  });
}

void read_transposed(const Slice& slice, float scale, Matrix to) {
  with_float_type(slice.dtype, [from = slice, scale, to](auto type) {
    const auto* const data = static_cast<decltype(type)*>(from.data);
    for (int64_t i = 0; i < to.row_stride; i += kLanes)
      for (int64_t j = 0; j < from.columns; j += kLanes) {
        const int64_t count = from.columns - j;
        Vec block[kLanes];
        for (int r = 0; r < kLanes; ++r)
          block[r] = i + r < from.rows
                         ? load_strided(data + (i + r) * from.row_stride + j * from.column_stride,
                                        from.column_stride, count)
                         : Vec{};
        transpose(block);
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r) store(to.row(j + r) + i, block[r] * scale);
      }
  });
}

void write_transposed(Matrix from, float scale, const Slice& slice) {
  with_float_type(slice.dtype, [from, scale, to = slice](auto type) {
    auto* const data = static_cast<decltype(type)*>(to.data);
    for (int64_t i = 0; i < to.rows; i += kLanes)
      for (int64_t j = 0; j < to.columns; j += kLanes) {
        const int64_t count = to.columns - j;
        Vec block[kLanes];
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; ++r)
          block[r] = r < count ? load(from.row(j + r) + i) * scale : Vec{};
        transpose(block);
        for (int r = 0; r < std::min<int64_t>(kLanes, to.rows - i); ++r)
          store(data + (i + r) * to.row_stride + j, block[r], count);
      }
  });
}

}  // namespace fk::FK_ISA::attention
