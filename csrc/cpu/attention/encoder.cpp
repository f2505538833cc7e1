// MultiTimeAttention in one call, made of the attention kernels and the experts' products.
#include <cmath>

#include "cpu/attention/kernels.h"
#include "cpu/blocks.h"
#include "cpu/experts/kernels.h"
#include "cpu/matrix.h"
#include "cpu/temporary.h"

namespace fk::FK_ISA {
namespace {

// A Linear layer on some rows, as a pool of one expert.
class Linear {
 public:
  Linear(In weight, int64_t rows)
      : weight_(weight), rows_(rows), outputs_(weight.size[0]), inputs_(weight.size[1]) {}

  void apply(In x, In bias, Out y) {
    grouped_product(shaped(x, {rows_, inputs_}), stacked(weight_), shaped(bias, {1, outputs_}),
                    numbers(&rows_), numbers(&first_), {}, {}, shaped(y, {rows_, outputs_}));
  }

  // A gradient with no elements is skipped, and only the weight's needs x.
  void differentiate(In grad, In x, Out x_grad, Out weight_grad, Out bias_grad) {
    const auto wanted = [](Out out, Out view) { return out.numel() > 0 ? view : Output{}; };
    grouped_product_backward(
        shaped(grad, {rows_, outputs_}), shaped(x ? x : x_grad, {rows_, inputs_}), stacked(weight_),
        {}, numbers(&rows_), numbers(&first_), {}, {},
        wanted(x_grad, shaped(x_grad, {rows_, inputs_})), wanted(weight_grad, stacked(weight_grad)),
        wanted(bias_grad, shaped(bias_grad, {1, outputs_})));
  }

 private:
  static Output numbers(int64_t* one) { return shaped({one, DType::kInt64}, {1}); }
  Output stacked(In weight) const { return shaped(weight, {1, outputs_, inputs_}); }

  In weight_;
  int64_t rows_, first_ = 0;
  const int64_t outputs_, inputs_;
};

// The queries, with the keys' projection folded in. Each head of a query becomes a query.
struct Queries {
  Queries(In features, In query_weight, In query_bias, In key_weight, int64_t heads)
      : count(features.size[1]), width(features.size[2]), heads(heads) {
    const Temporary projected({count, width});
    Linear(query_weight, count).apply(features, query_bias, projected);
    std::fill_n(apart.data(), count * heads * width, 0.f);
    for_each_head([&](int64_t joint, int64_t own) {
      std::copy_n(projected.data() + joint, width / heads, apart.data() + own);
    });
    Linear(key_weight, count * heads).differentiate(apart, {}, folded, {}, {});  // apart @ weight
  }

  // Calls body(where a head starts in [count, width], and where in `apart`).
  template <class Body>
  void for_each_head(Body&& body) const {
    for (int64_t i = 0; i < count * heads; ++i)
      body(i * (width / heads), i * width + i % heads * (width / heads));
  }

  double scale() const { return 1 / std::sqrt(double(width / heads)); }

  const int64_t count, width, heads;
  const Temporary apart{{count * heads, width}};  // each head in its own columns, and 0 elsewhere
  const Temporary folded{{1, 1, count* heads, width}};
};

// Times [1, count] that lie evenly over [0, 1]. Like torch.linspace, it counts from both ends.
struct QueryTimes {
  explicit QueryTimes(int64_t count) : grid({1, count}) {
    const float step = count > 1 ? 1.f / float(count - 1) : 0.f;
    for (int64_t i = 0; i < count; ++i)
      grid.data()[i] = i < std::max<int64_t>(count / 2, 1) ? step * i : 1 - step * (count - 1 - i);
  }

  const Temporary grid;
};

// For each sample of `rows` [B, Lq, width] and each vector of columns, calls body(their place in
// its first row, their place in `sums` [B, width], their number).
template <class Body>
void with_sample_sums(In rows, const Temporary& sums, Body&& body) {
  const int64_t queries = rows.size[1], width = rows.size[2];
  with_float_type(rows.dtype, [&](auto type) {
    parallel_for(rows.size[0], queries * width, [&](int64_t b) {
      for_each_vector(width, [&](int64_t j, int64_t n) {
        body(rows.as<decltype(type)>() + b * queries * width + j, sums.data() + b * width + j, n);
      });
    });
  });
}

Output as_one_head(In features) {
  return shaped(features, {features.size[0], 1, features.size[1], features.size[2]});
}

}  // namespace

void encode(In value, In times, In mask, In seed, In frequencies, In phases, In query_weight,
            In query_bias, In key_weight, In output_weight, In output_bias, In count_weight,
            int64_t, int64_t heads, double dropout_p, Out out, Out key_features, Out query_features,
            Out count_features, Out live, Out attended) {
  const int64_t batch = out.size[0], length = out.size[1], width = out.size[2];
  embed_series(times, QueryTimes(length).grid, frequencies, phases, value, mask, true, key_features,
               query_features, count_features, live);
  const Queries queries(query_features, query_weight, query_bias, key_weight, heads);
  attend(queries.folded, as_one_head(key_features), value, mask, seed, queries.scale(), dropout_p,
         false, attended, {}, {}, {}, {});
  Linear(output_weight, batch * length).apply(attended, output_bias, out);
  if (!count_weight) return;

  const Temporary from_counts({batch, width});
  Linear(count_weight, batch).apply(count_features, {}, from_counts);
  with_sample_sums(out, from_counts, [=](auto* column, const float* term, int64_t n) {
    for (int64_t i = 0; i < length; ++i, column += width)
      store(column, load(column, n) + load(term, n), n);
  });
}

void encode_backward(In grad, In key_features, In query_features, In count_features, In live,
                     In attended, In value, In times, In mask, In seed, In frequencies, In phases,
                     In query_weight, In query_bias, In key_weight, In output_weight, In,
                     In count_weight, int64_t heads, double dropout_p, bool for_value,
                     Out value_grad, Out frequencies_grad, Out phases_grad, Out query_weight_grad,
                     Out query_bias_grad, Out key_weight_grad, Out output_weight_grad,
                     Out output_bias_grad, Out count_weight_grad) {
  const int64_t batch = grad.size[0], length = grad.size[1], width = grad.size[2];
  if (count_weight) {
    const Temporary sums({batch, width});
    with_sample_sums(grad, sums, [=](const auto* column, float* sum, int64_t n) {
      Vec total{};
      for (int64_t i = 0; i < length; ++i) total += load(column + i * width, n);
      store(sum, total, n);
    });
    Linear(count_weight, batch).differentiate(sums, count_features, {}, count_weight_grad, {});
  }

  const Queries queries(query_features, query_weight, query_bias, key_weight, heads);
  const int64_t rows = length * heads, features = queries.width;
  const Temporary folded_grad({1, 1, rows, features});
  const Temporary key_grad({batch, 1, times.size[1], features});
  {
    const Temporary attended_grad({batch, rows, 1, value.size[2]}, attended.dtype);
    Linear(output_weight, batch * length)
        .differentiate(grad, attended, attended_grad, output_weight_grad, output_bias_grad);
    attend_backward(attended_grad, queries.folded, as_one_head(key_features), value, mask, seed, {},
                    {}, {}, {}, queries.scale(), dropout_p, false, true, true, for_value,
                    folded_grad, key_grad, value_grad);
  }

  const Temporary apart_grad({rows, features}), projected_grad({length, features});
  Linear fold(key_weight, rows);
  fold.differentiate(queries.apart, folded_grad, {}, key_weight_grad, {});
  fold.apply(folded_grad, {}, apart_grad);
  queries.for_each_head([&](int64_t joint, int64_t own) {
    std::copy_n(apart_grad.data() + own, features / heads, projected_grad.data() + joint);
  });
  const Temporary query_grad({length, features}), embedding_grad({2, features});
  Linear(query_weight, length)
      .differentiate(projected_grad, query_features, query_grad, query_weight_grad,
                     query_bias_grad);
  embed_series_backward(key_grad, query_grad, times, QueryTimes(length).grid, frequencies, phases,
                        live, embedding_grad);
  std::copy_n(embedding_grad.data(), features, frequencies_grad.as<float>());
  std::copy_n(embedding_grad.data() + features, features, phases_grad.as<float>());
}

}  // namespace fk::FK_ISA
