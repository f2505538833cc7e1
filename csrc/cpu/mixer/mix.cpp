// A thread takes all the tokens of a few samples through both norms and the product in its cache.
#include "cpu/dropout.h"
#include "cpu/gradient.h"
#include "cpu/mixer/kernels.h"
#include "cpu/mixer/norm.h"

namespace fk::FK_ISA::mixer {
namespace {

// Some samples of one group. In scratch it is a matrix [tokens, samples * padded width].
struct Chunk {
  int64_t group, first, samples;
};

struct Problem {
  Problem(In x, In weight, const Dropout& dropout)
      : groups(weight.size[0]),
        tokens(weight.size[1]),
        batch(x.size[2]),
        width(x.size[3]),
        dropout(dropout),
        weights(weight.numel()) {
    with_float_type(weight.dtype, [&](auto type) {
      convert(weight.as<decltype(type)>(), weights.data(), weight.numel());
    });
  }

  const int64_t groups, tokens, batch, width, room = padded(width);  // for each sample
  const int64_t chunk_samples = std::clamp<int64_t>(
      std::min<int64_t>(256, (1 << 14) / tokens) / room, 1, std::max<int64_t>(batch, 1));
  const int64_t chunks = ceil_div(batch, chunk_samples);  // of each group
  const int64_t stride = chunk_samples * room | kLanes;   // not a power of two
  const Dropout dropout;
  const Buffer<float> weights;

  Chunk chunk(int64_t group, int64_t i) const {
    return {group, i * chunk_samples, std::min(chunk_samples, batch - i * chunk_samples)};
  }
  Matrix weight(const Chunk& at) const { return {&weights[at.group * tokens * tokens], tokens}; }

  int64_t first_row(const Chunk& at, int64_t token) const {
    return (at.group * tokens + token) * batch + at.first;
  }
  Slice rows(In tensor, const Chunk& at, int64_t token) const {
    char* const data = tensor.as<char>() + first_row(at, token) * width * tensor.element_bytes();
    return {data, tensor.dtype, at.samples, width, width, 1};
  }
  // One token's rows lie far from the last one's, so the processor would not fetch them by itself.
  void prefetch_ahead(In tensor, const Chunk& at, int64_t token) const {
    const char* const later =
        static_cast<char*>(rows(tensor, at, std::min(token + 2, tokens - 1)).data);
    for (int64_t i = 0, bytes = at.samples * width * tensor.element_bytes(); i < bytes; i += 64)
      __builtin_prefetch(later + i);
  }
  void read(In tensor, const Chunk& at, int64_t token, float* to) const {
    prefetch_ahead(tensor, at, token);
    read_block(rows(tensor, at, token), to, room);
  }
  void write(const float* from, Out tensor, const Chunk& at, int64_t token) const {
    prefetch_ahead(tensor, at, token);
    write_block(from, room, rows(tensor, at, token));
  }

  // Calls body(the sample's first column in scratch).
  template <class Body>
  FK_INLINE void for_each_sample(const Chunk& at, Body&& body) const {
    for (int64_t sample = 0; sample < at.samples; ++sample) body(sample * room);
  }

  void read_and_normalise(In x, const Norm& norm, const Chunk& at, Matrix raw, Matrix out) const {
    for (int64_t t = 0; t < tokens; ++t) {
      read(x, at, t, raw.row(t));
      for_each_sample(at, [&](int64_t j) { norm.apply(raw.row(t) + j, out.row(t) + j); });
    }
  }

  void drop(const float* from, float* to, const Chunk& at, int64_t token) const {
    const Dropout own = dropout;
    for (int64_t sample = 0; sample < at.samples; ++sample, from += room, to += room) {
      const uint32_t key = own.row_key(first_row(at, token) + sample);
      for (int64_t j = 0; j < room; j += kLanes) store(to + j, load(from + j) * own.factor(key, j));
    }
  }
};

void add(const float* from, float* to, int64_t length) {
  for (int64_t j = 0; j < length; j += kLanes) store(to + j, load(to + j) + load(from + j));
}

// One thread's share of the backward pass.
struct Backward {
  const Problem& p;
  const Norm &before, &after;
  In mixed_grad, normed_grad, mixed, x;
  Out x_grad;

  const int64_t size = p.tokens * p.stride, token_room = padded(p.tokens) | kLanes;
  const Buffer<float> matrices{4 * size + 2 * p.stride}, turned{p.stride * token_room};
  // The sums: the weight's, and for the norms [4, room] both those of a task and of one chunk.
  const Buffer<float> weight_sums{p.tokens * token_room}, norm_sums{8 * p.room};

  void clear() const {
    std::fill_n(weight_sums.data(), p.tokens * token_room, 0.f);
    std::fill_n(norm_sums.data(), 4 * p.room, 0.f);
  }

  void run(const Chunk& at) const {
    const auto matrix = [&](int i) { return Matrix{&matrices[i * size], p.stride}; };
    const Matrix raw = matrix(0), normal = matrix(1), grad = matrix(2), spare = matrix(4);
    const Matrix dropped = p.dropout.active ? matrix(3) : grad;
    const int64_t columns = at.samples * p.room;
    float* const sums = &norm_sums[4 * p.room];
    std::fill_n(sums, 4 * p.room, 0.f);

    for (int64_t t = 0; t < p.tokens; ++t) {
      p.read(mixed, at, t, spare.row(0));
      p.read(mixed_grad, at, t, spare.row(1));
      p.read(normed_grad, at, t, grad.row(t));
      p.for_each_sample(at, [&](int64_t j) {
        after.differentiate(spare.row(0) + j, grad.row(t) + j, spare.row(1) + j, sums + 2 * p.room);
      });
      if (p.dropout.active) p.drop(grad.row(t), dropped.row(t), at, t);
    }

    p.read_and_normalise(x, before, at, raw, normal);
    read_block({normal.data, DType::kFloat32, columns, p.tokens, 1, p.stride}, turned.data(),
               token_room);
    multiply(p.tokens, columns, p.tokens, dropped, {turned.data(), token_room},
             {weight_sums.data(), token_room}, true);
    multiply(p.tokens, p.tokens, columns, p.weight(at).transposed(), dropped, normal, false);

    for (int64_t t = 0; t < p.tokens; ++t) {
      p.for_each_sample(at, [&](int64_t j) {
        before.differentiate(raw.row(t) + j, normal.row(t) + j, grad.row(t) + j, sums);
      });
      p.write(normal.row(t), x_grad, at, t);
    }
    add(sums, norm_sums.data(), 4 * p.room);
  }
};

}  // namespace
}  // namespace fk::FK_ISA::mixer

namespace fk::FK_ISA {

void mix(In x, In weight, In before_scale, In before_shift, In after_scale, In after_shift, In seed,
         double eps, double dropout_p, Out mixed, Out normed) {
  using namespace mixer;
  const Problem p(x, weight, {seed, dropout_p});
  const Norm before(before_scale, before_shift, eps), after(after_scale, after_shift, eps);
  const int64_t size = p.tokens * p.stride;
  const auto make_scratch = [&] { return Buffer<float>(3 * size); };
  parallel_tasks(
      p.groups * p.chunks, make_scratch, [&](int64_t task, const Buffer<float>& scratch) {
        const Chunk at = p.chunk(task / p.chunks, task % p.chunks);
        const Matrix sum{&scratch[0], p.stride}, normal{&scratch[size], p.stride};
        const Matrix product{&scratch[2 * size], p.stride};
        p.read_and_normalise(x, before, at, sum, normal);
        multiply(p.tokens, p.tokens, at.samples * p.room, p.weight(at), normal, product, false);
        for (int64_t t = 0; t < p.tokens; ++t) {
          if (p.dropout.active) p.drop(product.row(t), product.row(t), at, t);
          add(product.row(t), sum.row(t), at.samples * p.room);
          p.write(sum.row(t), mixed, at, t);
          p.for_each_sample(at, [&](int64_t j) { after.apply(sum.row(t) + j, normal.data + j); });
          p.write(normal.data, normed, at, t);
        }
      });
}

void mix_backward(In mixed_grad, In normed_grad, In mixed, In x, In weight, In before_scale,
                  In before_shift, In after_scale, In after_shift, In seed, double eps,
                  double dropout_p, Out x_grad, Out weight_grad, Out before_scale_grad,
                  Out before_shift_grad, Out after_scale_grad, Out after_shift_grad) {
  using namespace mixer;
  const Problem p(x, weight, {seed, dropout_p});
  const Norm before(before_scale, before_shift, eps), after(after_scale, after_shift, eps);
  // Each part of the samples has sums of its own. Their number follows from the shapes alone.
  const int64_t parts = std::max<int64_t>(
      1, std::min({p.chunks, ceil_div(32, p.groups), 2 + (1 << 19) / weight.numel()}));
  const int64_t tasks = parts * p.groups;
  const Gradient of_weight(weight_grad, parts);
  const Gradient of_norms[] = {{before_scale_grad, tasks},
                               {before_shift_grad, tasks},
                               {after_scale_grad, tasks},
                               {after_shift_grad, tasks}};
  const auto make_pass = [&] {
    return Backward{p, before, after, mixed_grad, normed_grad, mixed, x, x_grad};
  };
  parallel_tasks(tasks, make_pass, [&](int64_t task, const Backward& pass) {
    const int64_t group = task / parts, part = task % parts;
    pass.clear();
    for (int64_t i = p.chunks * part / parts; i < p.chunks * (part + 1) / parts; ++i)
      pass.run(p.chunk(group, i));
    write_block(pass.weight_sums.data(), pass.token_room,
                Slice::of_group(of_weight.part(part), group));
    for (int i = 0; i < 4; ++i)
      write_block(&pass.norm_sums[i * p.room], p.room, Norm::row_of(of_norms[i].part(task)));
  });
  of_weight.finish();
  for (const Gradient& gradient : of_norms) gradient.finish();
}

}  // namespace fk::FK_ISA
