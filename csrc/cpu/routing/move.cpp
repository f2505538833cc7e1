// Dispatch and combine. Each walks the tokens in order, so every expert's rows pass as one stream.
#include "cpu/routing/kernels.h"
#include "cpu/routing/rows.h"
#include "cpu/simd.h"

namespace fk::FK_ISA {

void gather_rows(In x, In slots, In choices, Out rows) {
  const int64_t bytes = x.size[1] * x.element_bytes();
  if (bytes == 0) return;
  zero_unused_rows(slots, choices, rows);
  parallel_for(x.size[0], slots.size[1] * x.size[1], [&](int64_t token) {
    prefetch_ahead<true>(slots, token, rows);
    for_each_kept(slots, token, rows.size[0], [&](int64_t, int64_t row) {
      std::memcpy(rows.as<char>() + row * bytes, x.as<char>() + token * bytes, bytes);
    });
  });
}

void sum_choices(In y, In weights, In slots, Out sums) {
  const int64_t width = y.size[1];
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    const T* const rows = y.as<T>();
    const float* const weight = weights.as<float>();
    parallel_for(sums.size[0], slots.size[1] * width, [&](int64_t token) {
      prefetch_ahead(slots, token, y);
      T* const sum = sums.as<T>() + token * width;
      // Several vectors at a time, to walk the choices less often.
      const auto add_up = [&](auto vectors, int64_t start, int64_t count) {
        Vec totals[vectors] = {};
        for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
          const float factor = weight ? weight[choice] : 1.f;
          for (int v = 0; v < vectors; ++v)
            totals[v] += factor * load(rows + row * width + start + v * kLanes, count);
        });
        for (int v = 0; v < vectors; ++v) store(sum + start + v * kLanes, totals[v], count);
      };
      int64_t start = 0;
      for (; start + 4 * kLanes <= width; start += 4 * kLanes)
        add_up(std::integral_constant<int, 4>{}, start, kLanes);
      for (; start < width; start += kLanes)
        add_up(std::integral_constant<int, 1>{}, start, width - start);
    });
  });
}

void sum_choices_backward(In grad, In y, In weights, In slots, In choices, Out y_grad,
                          Out weights_grad) {
  const int64_t width = y.size[1], k = slots.size[1];
  zero_unused_rows(slots, choices, y_grad);
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(grad.size[0], k * width, [&](int64_t token) {
      prefetch_ahead(slots, token, y);
      prefetch_ahead<true>(slots, token, y_grad);
      const T* const incoming = grad.as<T>() + token * width;
      std::fill_n(weights_grad.as<float>() + token * k, k, 0.f);
      for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
        const float weight = weights.as<float>()[choice];
        const T* const from = y.as<T>() + row * width;
        T* const to = y_grad.as<T>() + row * width;
        Vec product{};
        for_each_vector(width, [&](int64_t i, int64_t n) {
          const Vec g = load(incoming + i, n);
          product += g * load(from + i, n);
          store(to + i, g * weight, n);
        });
        weights_grad.as<float>()[choice] = reduce_sum(product);
      });
    });
  });
}

}  // namespace fk::FK_ISA
