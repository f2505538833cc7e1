// Into and out of the layout [M, Lq, B, D]. A task is a few samples of one modality.
#include <cstring>

#include "cpu/gradient.h"
#include "cpu/tokens/kernels.h"

namespace fk::FK_ISA {
namespace {

struct Layout {
  explicit Layout(In x)
      : length(x.size[1]), batch(x.size[2]), width(x.size[3]), modalities(x.size[0]) {}

  const int64_t length, batch, width, modalities;
  const int64_t samples = std::clamp<int64_t>((1 << 14) / (length * width), 1, 16);  // of a task
  // Even an empty batch has one, to write its sums of 0.
  const int64_t parts = std::max<int64_t>(ceil_div(batch, samples), 1);

  int64_t place(int64_t m, int64_t time, int64_t b) const {
    return ((m * length + time) * batch + b) * width;
  }

  // Calls body(a value of the type, task, modality, first sample, end).
  template <class Body>
  void share_out(DType dtype, Body&& body) const {
    with_float_type(dtype, [&](auto type) {
      parallel_for(modalities * parts, std::min(samples, batch) * length * width,
                   [&](int64_t task) {
                     const int64_t first = task % parts * samples;
                     body(type, task, task / parts, first, std::min(batch, first + samples));
                   });
    });
  }

  // Over the times of one sample, for a vector of its columns.
  template <class T>
  FK_INLINE Vec sum(const T* first, int64_t n) const {
    Vec total{};
    for (int64_t start = 0; start < length; start += 64) {  // short sums round less
      Vec part{};
      for (int64_t time = start; time < std::min(length, start + 64); ++time)
        part += load(first + time * batch * width, n);
      total += part;
    }
    return total;
  }
};

bool observes(In mask, int64_t b) {
  const int64_t cells = mask.numel() / mask.size[0];
  const char* const own = mask.as<char>() + b * cells;
  // All bytes are 0 if the first is, and each equals the next.
  return cells > 0 && (own[0] || std::memcmp(own, own + 1, cells - 1));
}

}  // namespace

void stack(In embeddings, const std::vector<Tensor>& encodings, const std::vector<Tensor>& masks,
           int64_t, Out x, Out present) {
  const Layout at(x);
  at.share_out(x.dtype, [&](auto type, int64_t, int64_t m, int64_t first, int64_t end) {
    using T = decltype(type);
    const int64_t own_length = encodings[m].size[1];
    for (int64_t b = first; b < end; ++b) {
      const bool seen = present.as<bool>()[m * at.batch + b] = observes(masks[m], b);
      const T* const from = seen ? encodings[m].as<T>() + b * own_length * at.width
                                 : embeddings.as<T>() + m * at.width;
      const int64_t step = seen && own_length > 1 ? at.width : 0;
      for (int64_t time = 0; time < at.length; ++time)
        std::memcpy(x.as<T>() + at.place(m, time, b), from + time * step, at.width * sizeof(T));
    }
  });
}

void stack_backward(In grad, In present, const std::vector<int64_t>&,
                    const std::vector<Output>& grads) {
  const Layout at(grad);
  const Gradient embeddings_grad(grads[0], at.parts);
  at.share_out(grad.dtype, [&](auto type, int64_t task, int64_t m, int64_t first, int64_t end) {
    using T = decltype(type);
    const int64_t own_length = grads[m + 1].size[1];
    float* const sum = embeddings_grad.part(task % at.parts).as<float>() + m * at.width;
    std::fill_n(sum, at.width, 0.f);
    for (int64_t b = first; b < end; ++b) {
      const T* const from = grad.as<T>() + at.place(m, 0, b);
      T* const to = grads[m + 1].as<T>() + b * own_length * at.width;
      if (!present.as<bool>()[m * at.batch + b]) {
        std::memset(to, 0, own_length * at.width * sizeof(T));
        for_each_vector(at.width, [&](int64_t j, int64_t n) {
          store(sum + j, load(sum + j, n) + at.sum(from + j, n), n);
        });
      } else if (own_length == 1) {
        for_each_vector(at.width,
                        [&](int64_t j, int64_t n) { store(to + j, at.sum(from + j, n), n); });
      } else {
        for (int64_t time = 0; time < at.length; ++time)
          std::memcpy(to + time * at.width, from + at.place(0, time, 0), at.width * sizeof(T));
      }
    }
  });
  embeddings_grad.finish();
}

void pool(In x, const std::vector<bool>& means, Out features) {
  const Layout at(x);
  const int64_t kinds = means.size();
  at.share_out(x.dtype, [&](auto type, int64_t, int64_t m, int64_t first, int64_t end) {
    using T = decltype(type);
    for (int64_t b = first; b < end; ++b)
      for (int64_t kind = 0; kind < kinds; ++kind) {
        const T* const from = x.as<T>() + at.place(m, means[kind] ? 0 : at.length - 1, b);
        T* const to = features.as<T>() + ((b * at.modalities + m) * kinds + kind) * at.width;
        for_each_vector(at.width, [&](int64_t j, int64_t n) {
          store(to + j, means[kind] ? at.sum(from + j, n) / float(at.length) : load(from + j, n),
                n);
        });
      }
  });
}

void pool_backward(In grad, const std::vector<bool>& means, const std::vector<int64_t>&,
                   Out x_grad) {
  const Layout at(x_grad);
  const int64_t kinds = means.size();
  at.share_out(grad.dtype, [&](auto type, int64_t, int64_t m, int64_t first, int64_t end) {
    using T = decltype(type);
    for (int64_t b = first; b < end; ++b)
      for_each_vector(at.width, [&](int64_t j, int64_t n) {
        const T* const from = grad.as<T>() + (b * at.modalities + m) * kinds * at.width + j;
        Vec of_mean{}, of_last{};
        for (int64_t kind = 0; kind < kinds; ++kind)
          (means[kind] ? of_mean : of_last) += load(from + kind * at.width, n);
        of_mean /= float(at.length);
        for (int64_t time = 0; time < at.length; ++time)
          store(x_grad.as<T>() + at.place(m, time, b) + j,
                time + 1 < at.length ? of_mean : of_mean + of_last, n);
      });
  });
}

}  // namespace fk::FK_ISA
