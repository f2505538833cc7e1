// The activations and their slopes. A gated one's value is multiplied by a second pre-activation.
//
// To add one, write a struct like these and list it in `Activation`.
#pragma once

#include <string>
#include <variant>

#include "cpu/simd.h"

namespace fk::FK_ISA::experts {

struct Activated {
  Vec value, slope;
};

// scale * 2^(x * factor) to 2e-7, for exponents from -127, which gives 0, to 128, which gives
// infinity. Its callers bound x anyway, so it takes half the instructions of the general exp.
FK_INLINE Vec power_of_two(Vec x, float factor, float scale = 1) {
  constexpr float kRounder = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
  const Vec shifted = x * factor + kRounder, r = x * factor - (shifted - kRounder);
  Vec series = splat(0.00132647423f * scale);
  for (const float term : {0.00967151798f, 0.0555073376f, 0.240222420f, 0.693146978f, 1.f})
    series = series * r + term * scale;
  return series * (Vec)((UintVec)shifted << 23);
}

struct Gelu {
  static constexpr const char* kName = "gelu";
  static constexpr bool kGated = false;

  // The normal tail beyond a = |z| is exp(-a^2 / 2) times a rational function of a, fitted to a
  // relative error of 9e-8 (1 + a^2 / 4). The slope shares that exponential.
  FK_INLINE Activated operator()(Vec z) const {
    constexpr float kScale = 0.398825387f, kDensityAtZero = 0.398942280f;
    const Vec a = min(splat(13.27f), abs(z));  // where the exponent reaches -127
    const Vec numerator = ((a + 7.44361706f) * a + 23.3940094f) * a + 33.9377450f;
    const Vec denominator =
        (((a + 7.43157033f) * a + 24.5256745f) * a + 40.2592263f) * a + 27.0704708f;
    const Vec ratio = numerator / denominator, bell = power_of_two(a * a, -0.721347520f, kScale);
    const Vec left_slope = bell * (ratio - a * (kDensityAtZero / kScale));  // at -a
    return {max(Vec{}, z) - a * (bell * ratio), (IntVec)z < 0 ? left_slope : 1.f - left_slope};
  }
};

// z * sigmoid(u), given u and its derivative in z.
FK_INLINE Activated times_sigmoid(Vec z, Vec u, Vec u_slope) {
  const Vec bounded = min(splat(88.f), max(splat(-88.7f), u));
  const Vec sigmoid = 1.f / (power_of_two(bounded, -1.44269504f) + 1.f), value = z * sigmoid;
  return {value, sigmoid + value * (1.f - sigmoid) * u_slope};
}

struct GeluTanh {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr bool kGated = false;

  FK_INLINE Activated operator()(Vec z) const {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    const Vec square = z * z;
    return times_sigmoid(z, z * (square * kCubic + kLinear), square * (3 * kCubic) + kLinear);
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  static constexpr bool kGated = false;

  FK_INLINE Activated operator()(Vec z) const { return times_sigmoid(z, z, splat(1)); }
};

struct Relu {
  static constexpr const char* kName = "relu";
  static constexpr bool kGated = false;

  FK_INLINE Activated operator()(Vec z) const {
    return {max(Vec{}, z), z <= 0.f ? Vec{} : splat(1)};
  }
};

struct Swiglu : Silu {
  static constexpr const char* kName = "swiglu";
  static constexpr bool kGated = true;
};

// The only list of them: one that lacks a name or a function does not compile.
using Activation = std::variant<Gelu, GeluTanh, Relu, Silu, Swiglu>;

template <size_t kFirst = 0>
Activation activation_named(const std::string& name) {
  if constexpr (kFirst == std::variant_size_v<Activation>) {
    throw std::invalid_argument("unknown activation " + name);
  } else {
    using Function = std::variant_alternative_t<kFirst, Activation>;
    return name == Function::kName ? Function{} : activation_named<kFirst + 1>(name);
  }
}

template <class Body>
auto with_activation(const Activation& activation, Body&& body) {
  return std::visit(body, activation);
}

inline bool is_gated(const Activation& activation) {
  return with_activation(activation, [](auto function) { return function.kGated; });
}

}  // namespace fk::FK_ISA::experts
