// The log of a mixture of softmaxes. Choice j's term in a column is log w_j + log_softmax(y_j).
#include "cpu/routing/kernels.h"
#include "cpu/routing/rows.h"
#include "cpu/simd_math.h"

namespace fk::FK_ISA {
namespace {

// One token's choices of non-zero weight.
template <class T>
class Mixture {
 public:
  struct Part {
    int64_t choice, row;
    float log_weight, peak, log_sum;
  };

  Mixture(In y, In weights, In slots)
      : y_(y), weights_(weights), slots_(slots), parts_(slots.size[1]), terms_(slots.size[1]) {}

  // normalizer(choice, row's data) gives the row's peak and the log of its sum below that peak.
  template <class Normalizer>
  void select(int64_t token, Normalizer&& normalizer) {
    size = 0;
    for_each_kept(slots_, token, y_.size[0], [&](int64_t choice, int64_t row) {
      const float weight = weights_.as<float>()[choice];
      if (weight == 0) return;
      const float* found = normalizer(choice, y_.as<T>() + row * y_.size[1]);
      parts_[size++] = {choice, row, std::log(weight), found[0], found[1]};
    });
  }

  const Part& part(int64_t j) const { return parts_[j]; }

  FK_INLINE Vec log_softmax(int64_t j, int64_t column, int64_t count) const {
    const Part& p = parts_[j];
    return load(y_.as<T>() + p.row * y_.size[1] + column, count) - p.peak - p.log_sum;
  }

  // These columns of the mixture are peak + log(sum), and scaled(j) is choice j's part of sum.
  FK_INLINE void weigh(int64_t column, int64_t count, Vec& peak, Vec& sum) {
    peak = splat(std::numeric_limits<float>::lowest());
    for (int64_t j = 0; j < size; ++j) {
      terms_[j] = log_softmax(j, column, count) + parts_[j].log_weight;
      peak = max(terms_[j], peak);
    }
    sum = Vec{};
    for (int64_t j = 0; j < size; ++j) sum += terms_[j] = exp(terms_[j] - peak);
  }
  FK_INLINE Vec scaled(int64_t j) const { return terms_[j]; }

  int64_t size = 0;

 private:
  In y_, weights_, slots_;
  Buffer<Part> parts_;
  Buffer<Vec> terms_;
};

FK_INLINE Vec first_lanes(Vec x, int64_t count, float others) {
  return lane_numbers() < int32_t(count) ? x : splat(others);
}

// Runs body(token, mixture) for every token.
template <class T, class Body>
void for_each_token(In y, In weights, In slots, Body&& body) {
  const int64_t tokens = slots.size[0], run = ceil_div(4096, std::max<int64_t>(y.size[1], 1));
  parallel_tasks(
      ceil_div(tokens, run), [&] { return Mixture<T>(y, weights, slots); },
      [&](int64_t task, Mixture<T>& mixture) {
        for (int64_t token = task * run; token < std::min(tokens, (task + 1) * run); ++token)
          body(token, mixture);
      });
}

}  // namespace

void log_mixture(In y, In weights, In slots, Out out, Out normalizers) {
  const int64_t width = y.size[1];
  std::fill_n(normalizers.as<float>(), normalizers.numel(), 0.f);
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_token<T>(y, weights, slots, [&](int64_t token, Mixture<T>& mixture) {
      mixture.select(token, [&](int64_t choice, const T* row) {
        Vec peaks = splat(-kInfinity), sums{};
        for_each_vector(width, [&](int64_t i, int64_t n) {
          peaks = max(first_lanes(load(row + i, n), n, -kInfinity), peaks);
        });
        float* const found = normalizers.as<float>() + 2 * choice;
        const float peak = found[0] = reduce_max(peaks);
        for_each_vector(width, [&](int64_t i, int64_t n) {
          sums += first_lanes(exp(load(row + i, n) - peak), n, 0);
        });
        found[1] = std::log(reduce_sum(sums));
        return found;
      });
      for_each_vector(width, [&](int64_t i, int64_t n) {
        Vec peak, sum;
        mixture.weigh(i, n, peak, sum);
        store(out.as<float>() + token * width + i, mixture.size ? peak + log(sum) : Vec{}, n);
      });
    });
  });
}

// With r_j the share of choice j in a column, and R_j the sum over columns of grad * r_j:
// y_grad_j = grad * r_j - softmax(y_j) * R_j, and weights_grad_j = R_j / w_j.
void log_mixture_backward(In grad, In y, In weights, In slots, In choices, In normalizers,
                          Out y_grad, Out weights_grad) {
  const int64_t width = y.size[1], k = slots.size[1];
  zero_unused_rows(choices, y_grad);
  with_float_type(y.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_token<T>(y, weights, slots, [&](int64_t token, Mixture<T>& mixture) {
      std::fill_n(weights_grad.as<float>() + token * k, k, 0.f);
      for_each_kept(slots, token, y.size[0], [&](int64_t choice, int64_t row) {
        if (weights.as<float>()[choice] == 0) std::fill_n(y_grad.as<T>() + row * width, width, T{});
      });
      mixture.select(
          token, [&](int64_t choice, const T*) { return normalizers.as<float>() + 2 * choice; });

      const int64_t vectors = ceil_div(width, kLanes);
      const Buffer<Vec> shares(mixture.size * vectors);  // grad * r_j
      for_each_vector(width, [&](int64_t i, int64_t n) {
        Vec peak, sum;
        mixture.weigh(i, n, peak, sum);
        const Vec g = load(grad.as<float>() + token * width + i, n) / sum;
        for (int64_t j = 0; j < mixture.size; ++j)
          shares[j * vectors + i / kLanes] = first_lanes(g * mixture.scaled(j), n, 0);
      });
      for (int64_t j = 0; j < mixture.size; ++j) {
        const auto& part = mixture.part(j);
        const Vec* const share = &shares[j * vectors];
        Vec totals{};
        for (int64_t v = 0; v < vectors; ++v) totals += share[v];
        const float total = reduce_sum(totals);
        weights_grad.as<float>()[part.choice] = total / weights.as<float>()[part.choice];
        for_each_vector(width, [&](int64_t i, int64_t n) {
          const Vec softmax = exp(mixture.log_softmax(j, i, n));
          store(y_grad.as<T>() + part.row * width + i, share[i / kLanes] - softmax * total, n);
        });
      }
    });
  });
}

}  // namespace fk::FK_ISA
