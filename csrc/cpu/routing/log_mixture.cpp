// The log of a mixture of softmaxes; csrc/routing.h has the formulas.
#include "cpu/routing/kernels.h"
#include "cpu/routing/rows.h"
#include "cpu/simd_math.h"

namespace fk::FK_ISA {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();

FK_INLINE Vec first_lanes(Vec x, int64_t count, float others) {
  return lane_numbers() < int32_t(count) ? x : splat(others);
}

// The sum of term(start, count) over a row, in two levels so that long rows keep their digits.
template <class Term>
FK_INLINE float sum_over_row(int64_t width, Term&& term) {
  Vec total{};
  for (int64_t block = 0; block < width; block += 32 * kLanes) {
    Vec part{};
    for_each_vector(std::min<int64_t>(32 * kLanes, width - block),
                    [&](int64_t i, int64_t n) { part += first_lanes(term(block + i, n), n, 0); });
    total += part;
  }
  return reduce_sum(total);
}

template <class T>
Normalizer normalize(const T* row, int64_t width, float weight) {
  Vec peaks = splat(-kInfinity);
  for_each_vector(width, [&](int64_t i, int64_t n) {
    peaks = max(first_lanes(load(row + i, n), n, -kInfinity), peaks);
  });
  const float peak = reduce_max(peaks);
  const float sum =
      sum_over_row(width, [&](int64_t i, int64_t n) { return exp(load(row + i, n) - peak); });
  return {peak, std::log(sum), std::log(weight)};
}

}  // namespace

void log_mixture(In y, In weights, In slots, Out mixture, Out normalizers_out) {
  const int64_t width = y.size[1], k = slots.size[1];
  Normalizer* const normalizers = normalizers_out.as<Normalizer>();
  with_float_type(y.dtype, [&](auto type) {
    const auto* const rows = y.as<decltype(type)>();
    parallel_for(slots.size[0], 8 * k * width, [&](int64_t token) {
      const auto each_counted = [&](auto&& visit) {
        for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
          if (weights.as<float>()[choice] != 0) visit(choice, rows + row * width);
        });
      };
      bool alive = false;
      std::fill_n(normalizers + token * k, k, Normalizer{});
      each_counted([&](int64_t choice, const auto* row) {
        normalizers[choice] = normalize(row, width, weights.as<float>()[choice]);
        alive = true;
      });
      for_each_vector(width, [&](int64_t i, int64_t n) {
        Vec peak = splat(kLowest), sum{};
        each_counted([&](int64_t choice, const auto* row) {
          peak = max(normalizers[choice].term(load(row + i, n)), peak);
        });
        each_counted([&](int64_t choice, const auto* row) {
          sum += exp(normalizers[choice].term(load(row + i, n)) - peak);
        });
        store(mixture.as<float>() + token * width + i, alive ? peak + log(sum) : Vec{}, n);
      });
    });
  });
}

void log_mixture_backward(In grad, In y, In weights, In slots, In choices, In mixture,
                          In normalizers, Out y_grad, Out weights_grad) {
  const int64_t width = y.size[1], k = slots.size[1];
  zero_unused_rows(choices, y_grad);
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(slots.size[0], 8 * k * width, [&](int64_t token) {
      const float *g = grad.as<float>() + token * width,
                  *mixed = mixture.as<float>() + token * width;
      std::fill_n(weights_grad.as<float>() + token * k, k, 0.f);
      for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
        const T* const from = y.as<T>() + row * width;
        T* const to = y_grad.as<T>() + row * width;
        const float weight = weights.as<float>()[choice];
        if (weight == 0) return void(std::fill_n(to, width, T{}));

        const Normalizer normalizer = normalizers.as<Normalizer>()[choice];
        const auto share = [&](int64_t i, int64_t n) {
          const Vec term = normalizer.term(load(from + i, n));
          return load(g + i, n) * exp(term - max(splat(kLowest), load(mixed + i, n)));
        };
        const float total = sum_over_row(width, share);
        weights_grad.as<float>()[choice] = total / weight;
        for_each_vector(width, [&](int64_t i, int64_t n) {
          store(to + i, share(i, n) - exp(normalizer.log_softmax(load(from + i, n))) * total, n);
        });
      });
    });
  });
}

}  // namespace fk::FK_ISA
