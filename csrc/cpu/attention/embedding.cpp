// Time features: feature 0 is an angle, time * frequency + phase, and the others are angles' sines.
#include "cpu/attention/kernels.h"
#include "cpu/attention/mask.h"
#include "cpu/matrix.h"
#include "cpu/simd_math.h"

namespace fk::FK_ISA {
namespace {

// sin(x + quarter_turns * pi / 2)
FK_INLINE Vec sine(Vec x, int quarter_turns) {
  if (any(abs(x) > 8192.f)) {  // the reduction below would lose digits
    for (int lane = 0; lane < kLanes; ++lane)
      x[lane] = quarter_turns ? std::cos(x[lane]) : std::sin(x[lane]);
    return x;
  }
  constexpr float kRounder = 0x1.8p23f;
  const Vec shifted = x * 0.636619772f + kRounder, n = shifted - kRounder;
  // pi / 2 in three parts, the first two short enough that their products with n are exact.
  const Vec r = x - n * 1.5703125f - n * 4.83751297e-4f - n * 7.54978995e-8f, square = r * r;
  Vec odd = square * (1.f / 362880) - 1.f / 5040, even = square * (1.f / 40320) - 1.f / 720;
  for (const float term : {1.f / 120, -1.f / 6, 1.f}) odd = odd * square + term;
  for (const float term : {1.f / 24, -0.5f, 1.f}) even = even * square + term;
  const UintVec quadrant = (UintVec)shifted + uint32_t(quarter_turns);
  return (Vec)((UintVec)((quadrant & 1u) != 0u ? even : odd * r) ^ ((quadrant & 2u) << 30));
}

struct TimeFeatures {
  TimeFeatures(In frequencies, In phases)
      : frequencies(frequencies.as<float>()), phases(phases.as<float>()), count(phases.size[0]) {}

  FK_INLINE Vec angles(float time, int64_t first, int64_t n) const {
    return load(frequencies + first, n) * time + load(phases + first, n);
  }
  static FK_INLINE IntVec is_affine(int64_t first) { return lane_numbers() == int32_t(-first); }

  // `live` may be null. The features of the other times are 0.
  template <class T>
  void embed(In times, const bool* live, T* to) const {
    constexpr int64_t kSineCost = 2;
    const float* const time = times.as<float>();
    parallel_for(times.numel(), kSineCost * padded(count), [*this, time, live, to](int64_t row) {
      for_each_vector(count, [&](int64_t i, int64_t n) {
        if (live && !live[row]) return store(to + row * count + i, Vec{}, n);
        const Vec x = angles(time[row], i, n);
        store(to + row * count + i, is_affine(i) ? x : sine(x, 0), n);
      });
    });
  }

  // sums is [2, count]: the gradients of the frequencies and of the phases.
  template <class T>
  void differentiate(const float* times, const bool* live, int64_t rows, const T* grad,
                     float* sums) const {
    for_each_vector(count, [&](int64_t i, int64_t n) {
      Vec for_frequencies{}, for_phases{};
      for (int64_t row = 0; row < rows; ++row) {
        if (live && !live[row]) continue;
        const Vec slope = is_affine(i) ? splat(1) : sine(angles(times[row], i, n), 1);
        const Vec for_angles = load(grad + row * count + i, n) * slope;
        for_frequencies += for_angles * times[row];
        for_phases += for_angles;
      }
      store(sums + i, for_frequencies, n);
      store(sums + count + i, for_phases, n);
    });
  }

  const float *const frequencies, *const phases;
  const int64_t count;
};

void find_live(const uint8_t* mask, int64_t keys, int64_t width, bool* live) {
  for (int64_t key = 0; key < keys; ++key) {
    bool found = width == 0;
    for (int64_t c = 0; c < width && !found; c += 64)
      found = attention::mask_bits(mask + key * width + c, width - c);
    live[key] = found;
  }
}

// Each channel's presence, then log(1 + its count).
template <class T>
void count_observations(const uint8_t* mask, const bool* live, int64_t keys, int64_t width,
                        int64_t channels, T* to) {
  const int32_t steps = std::count(live, live + keys, true);
  for_each_vector(channels, [&](int64_t i, int64_t n) {
    IntVec counts = IntVec{} + (width > 1 ? 0 : steps);
    for (int64_t key = 0; width > 1 && key < keys; ++key) {
      if (!live[key]) continue;
      const int32_t bits = attention::mask_bits(mask + key * width + i, n);
      counts += ((IntVec{} + bits) >> lane_numbers()) & 1;
    }
    store(to + i, counts > 0 ? splat(1) : Vec{}, n);
    store(to + channels + i, log(__builtin_convertvector(counts + 1, Vec)), n);
  });
}

}  // namespace

void embed_series(In times, In query_times, In frequencies, In phases, In, In mask, bool,
                  Out key_features, Out query_features, Out count_features, Out live) {
  const TimeFeatures features(frequencies, phases);
  const int64_t keys = times.size[1], width = mask.size[2], channels = count_features.size[2] / 2;
  with_float_type(key_features.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(times.size[0], keys * (width + 1), [&](int64_t b) {
      const uint8_t* const seen = mask.as<uint8_t>() + b * keys * width;
      bool* const alive = live.as<bool>() + b * keys;
      find_live(seen, keys, width, alive);
      count_observations(seen, alive, keys, width, channels,
                         count_features.as<T>() + b * 2 * channels);
    });
    features.embed(times, live.as<bool>(), key_features.as<T>());
    features.embed(query_times, nullptr, query_features.as<T>());
  });
}

void embed_series_backward(In key_grad, In query_grad, In times, In query_times, In frequencies,
                           In phases, In live, Out parameter_grads) {
  const TimeFeatures features(frequencies, phases);
  const int64_t key_runs = ceil_div(times.numel(), kSumBlock), width = 2 * features.count;
  const int64_t runs = key_runs + ceil_div(query_times.numel(), kSumBlock);
  const Buffer<float> parts(runs * width);
  with_float_type(key_grad.dtype, [&](auto type) {
    parallel_for(runs, kSumBlock * width, [&](int64_t run) {
      const bool of_keys = run < key_runs;
      In steps = of_keys ? times : query_times, grad = of_keys ? key_grad : query_grad;
      const int64_t first = (of_keys ? run : run - key_runs) * kSumBlock;
      features.differentiate(steps.as<float>() + first, of_keys ? live.as<bool>() + first : nullptr,
                             std::min(kSumBlock, steps.numel() - first),
                             grad.as<decltype(type)>() + first * features.count,
                             &parts[run * width]);
    });
  });
  const Buffer<double> totals(width);
  std::fill_n(totals.data(), width, 0.);
  for (int64_t run = 0; run < runs; ++run)
    for (int64_t i = 0; i < width; ++i) totals[i] += parts[run * width + i];
  std::copy_n(totals.data(), width, parameter_grads.as<float>());
}

}  // namespace fk::FK_ISA
