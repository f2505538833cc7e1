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

// One token's rows, each as exp(y - its peak), and the factors that make them a mixture.
template <class T>
class Mixture {
 public:
  Mixture(int64_t k, int64_t width)
      : width_(width), stride_(round_up(width, kLanes)), parts_(k), powers_(k * stride_) {}

  void clear() { count_ = 0; }

  Normalizer add(const T* row, float weight) {
    Vec peaks = splat(-kInfinity);
    for_each_vector(width_, [&](int64_t i, int64_t n) {
      peaks = max(first_lanes(load(row + i, n), n, -kInfinity), peaks);
    });
    const float peak = reduce_max(peaks);
    float* const powers = &powers_[count_ * stride_];
    const float sum = sum_over_row(width_, [&](int64_t i, int64_t n) {
      const Vec power = exp(load(row + i, n) - peak);
      store(powers + i, power);
      return power;
    });
    const Normalizer normalizer{peak, std::log(sum), std::log(weight)};
    parts_[count_++] = {row, normalizer, weight > 0 ? weight / sum : NAN};
    return normalizer;
  }

  void write_log(float* to) const {
    if (count_ == 0) return void(std::fill_n(to, width_, 0.f));
    float least = 0x1p-30f;  // a smaller mixture may lack terms that underflowed
    for (int64_t j = 0; j < count_; ++j) least = std::max(least, 0x1p-30f * parts_[j].factor);
    for_each_vector(width_, [&](int64_t i, int64_t n) {
      Vec sum{};
      for (int64_t j = 0; j < count_; ++j)
        sum += load(&powers_[j * stride_ + i]) * parts_[j].factor;
      sum = first_lanes(sum, n, least);
      store(to + i, any(~((sum >= least) & (sum < kInfinity))) ? in_log_space(i, n) : log(sum), n);
    });
  }

 private:
  struct Part {
    const T* row;
    Normalizer normalizer;
    float factor;
  };

  Vec in_log_space(int64_t i, int64_t n) const {
    const auto term = [&](int64_t j) {
      return parts_[j].normalizer.term(load(parts_[j].row + i, n));
    };
    Vec peak = splat(kLowest), sum{};
    for (int64_t j = 0; j < count_; ++j) peak = max(term(j), peak);
    for (int64_t j = 0; j < count_; ++j) sum += exp(term(j) - peak);
    return peak + log(sum);
  }

  const int64_t width_, stride_;
  const Buffer<Part> parts_;
  const Buffer<float> powers_;
  int64_t count_ = 0;
};

}  // namespace

void log_mixture(In y, In weights, In slots, Out mixture, Out normalizers_out) {
  const int64_t width = y.size[1], k = slots.size[1];
  Normalizer* const normalizers = normalizers_out.as<Normalizer>();
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    const auto make_mixture = [&] { return Mixture<T>(k, width); };
    parallel_for(slots.size[0], 8 * k * width, make_mixture, [&](int64_t token, Mixture<T>& own) {
      prefetch_ahead(slots, token, y);
      own.clear();
      std::fill_n(normalizers + token * k, k, Normalizer{});
      for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
        if (const float weight = weights.as<float>()[choice]; weight != 0)
          normalizers[choice] = own.add(y.as<T>() + row * width, weight);
      });
      own.write_log(mixture.as<float>() + token * width);
    });
  });
}

void log_mixture_backward(In grad, In y, In weights, In slots, In choices, In mixture,
                          In normalizers, Out y_grad, Out weights_grad) {
  const int64_t width = y.size[1], k = slots.size[1];
  zero_unused_rows(slots, choices, y_grad);
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    const auto make_row = [&] { return Buffer<float>(round_up(width, kLanes)); };
    parallel_for(slots.size[0], 8 * k * width, make_row, [&](int64_t token, Buffer<float>& shares) {
      prefetch_ahead(slots, token, y);
      prefetch_ahead<true>(slots, token, y_grad);
      const float *g = grad.as<float>() + token * width,
                  *mixed = mixture.as<float>() + token * width;
      std::fill_n(weights_grad.as<float>() + token * k, k, 0.f);
      for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
        const T* const from = y.as<T>() + row * width;
        T* const to = y_grad.as<T>() + row * width;
        const float weight = weights.as<float>()[choice];
        if (weight == 0) return void(std::fill_n(to, width, T{}));

        const Normalizer normalizer = normalizers.as<Normalizer>()[choice];
        const float total = sum_over_row(width, [&](int64_t i, int64_t n) {
          const Vec term = normalizer.term(load(from + i, n));
          const Vec share = load(g + i, n) * exp(term - max(splat(kLowest), load(mixed + i, n)));
          store(&shares[i], share);
          return share;
        });
        weights_grad.as<float>()[choice] = total / weight;
        for_each_vector(width, [&](int64_t i, int64_t n) {
          store(to + i, load(&shares[i]) - exp(normalizer.log_softmax(load(from + i, n))) * total,
                n);
        });
      });
    });
  });
}

}  // namespace fk::FK_ISA
