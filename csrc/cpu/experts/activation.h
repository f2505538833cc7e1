// The activations and their slopes. A gated one's value is multiplied by a second pre-activation.
#pragma once

#include <string>
#include <variant>

#include "cpu/simd_math.h"

namespace fk::FK_ISA::experts {

struct Activated {
  Vec value, slope;
};

struct Gelu {
  static constexpr const char* kName = "gelu";
  static constexpr bool kGated = false;

  // The normal tail beyond |z| is exp(-z^2 / 2) times a polynomial in 1 / (1 + 0.3 |z|), fitted
  // to a relative error of 3e-8 (1 + z^2 / 4). The slope shares that exponential.
  FK_INLINE Activated operator()(Vec z) const {
    const Vec bell = exp(z * z * -0.5f), t = 1.f / (abs(z) * 0.3f + 1.f);
    Vec series = t * 0.0364207737f - 0.159959331f;
    for (const float term :
         {0.210396826f, -0.0566451326f, 0.129657283f, 0.0997480080f, 0.120749779f, 0.119631805f})
      series = series * t + term;
    const Vec tail = series * t * bell, below = z < 0.f ? tail : 1.f - tail;
    return {z * below, below + z * bell * 0.398942280f};
  }
};

// z * sigmoid(u), given u and its derivative in z.
FK_INLINE Activated times_sigmoid(Vec z, Vec u, Vec u_slope) {
  const Vec sigmoid = 1.f / (1.f + exp(-u)), value = z * sigmoid;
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
