// The activations and their slopes.
#pragma once

#include <string>

#include "cpu/simd_math.h"

namespace fk::FK_ISA::experts {

struct Activated {
  Vec value, slope;
};

struct Gelu {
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
  FK_INLINE Activated operator()(Vec z) const {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    const Vec square = z * z;
    return times_sigmoid(z, z * (square * kCubic + kLinear), square * (3 * kCubic) + kLinear);
  }
};

struct Silu {
  FK_INLINE Activated operator()(Vec z) const { return times_sigmoid(z, z, splat(1)); }
};

struct Relu {
  FK_INLINE Activated operator()(Vec z) const {
    return {max(Vec{}, z), z <= 0.f ? Vec{} : splat(1)};
  }
};

enum class Activation { kGelu, kGeluTanh, kRelu, kSilu, kSwiglu };

inline Activation activation_named(const std::string& name) {
  const char* const names[] = {"gelu", "gelu_tanh", "relu", "silu", "swiglu"};
  const auto found = std::find(std::begin(names), std::end(names), name);
  if (found == std::end(names)) throw std::invalid_argument("unknown activation " + name);
  return Activation(found - names);
}

// Calls body(function, gated). A gated function's value is multiplied by a second pre-activation.
template <class Body>
void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kGelu:
      return body(Gelu{}, std::false_type{});
    case Activation::kGeluTanh:
      return body(GeluTanh{}, std::false_type{});
    case Activation::kRelu:
      return body(Relu{}, std::false_type{});
    case Activation::kSilu:
      return body(Silu{}, std::false_type{});
    case Activation::kSwiglu:
      return body(Silu{}, std::true_type{});
  }
}

}  // namespace fk::FK_ISA::experts
