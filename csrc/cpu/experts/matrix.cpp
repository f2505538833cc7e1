#include "cpu/experts/matrix.h"

namespace fk::FK_ISA::experts {

void copy(const Matrix& from, const Matrix& to) {
  with_float_type(from.dtype, [&](auto from_type) {
    with_float_type(to.dtype, [&](auto to_type) {
      using From = decltype(from_type);
      const int64_t rows = from.rows, columns = from.columns;
      for (int64_t i = 0; i < rows; ++i) {
        const From *const source = from.row<From>(i), *const later = from.row_ahead<From>(i);
        auto* const target = to.row<decltype(to_type)>(i);
        for_each_vector(columns, [&](int64_t j, int64_t n) {
          __builtin_prefetch(later + j);
          store(target + j, load(source + j, n), n);
        });
      }
    });
  });
}

float dot(const Matrix& a, const Matrix& b) {
  Vec total{};
  with_float_type(a.dtype, [&](auto a_type) {
    with_float_type(b.dtype, [&](auto b_type) {
      for_each_vector(a.columns, [&](int64_t j, int64_t n) {
        total += load(a.row<decltype(a_type)>(0) + j, n) * load(b.row<decltype(b_type)>(0) + j, n);
      });
    });
  });
  return reduce_sum(total);
}

void add_rows(const Matrix& from, const float* factors, float* sum) {
  with_float_type(from.dtype, [&](auto type) {
    // A few rows at a time: they stay in cache, and short sums round less.
    for_each_part({0, from.rows}, 16, [&](Range rows) {
      for_each_vector(from.columns, [&](int64_t j, int64_t n) {
        Vec total{};
        for (int64_t i = rows.first; i < rows.end(); ++i)
          total += load(from.row<decltype(type)>(i) + j, n) * (factors ? factors[i] : 1.f);
        store(sum + j, load(sum + j, n) + total, n);
      });
    });
  });
}

}  // namespace fk::FK_ISA::experts
