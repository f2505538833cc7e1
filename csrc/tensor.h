// What a kernel sees of a tensor: a raw pointer, its element type and its shape.
#pragma once

#include <cstdint>
#include <stdexcept>

#ifdef __CUDACC__
#define FK_SHARED __host__ __device__ inline
#else
#define FK_SHARED inline
#endif

namespace fk {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

enum class DType { kNone, kFloat32, kFloat16, kBFloat16, kBool, kInt32, kInt64 };

// Contiguous, unless its operation lists it as `strided`. Python's None converts to false.
struct Tensor {
  static constexpr int kMaxRank = 5;

  void* data = nullptr;
  DType dtype = DType::kNone;
  int rank = 0;
  int64_t size[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // in elements

  explicit operator bool() const { return dtype != DType::kNone; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  int64_t numel() const {
    int64_t count = dtype != DType::kNone;
    for (int axis = 0; axis < rank; ++axis) count *= size[axis];
    return count;
  }

  int64_t element_bytes() const {
    constexpr int kBytes[] = {0, 4, 2, 2, 1, 4, 8};
    return kBytes[static_cast<int>(dtype)];
  }
};

// A fresh, contiguous tensor. The kernel must write all of it that is read later.
struct Output : Tensor {};

// How kernels take their tensors.
using In = const Tensor&;
using Out = const Output&;

// Calls body with a float, a Half or a BFloat16, whose type is all that matters.
template <class Body>
void with_float_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    default:
      throw std::invalid_argument("expected a float32, float16 or bfloat16 tensor");
  }
}

FK_SHARED constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FK_SHARED constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace fk
