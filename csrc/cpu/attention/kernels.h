// The attention kernels' signatures. problem.h has a glossary.
#pragma once

#include "cpu/isa.h"

namespace fk {

// `mask` and `seed` may be absent. `mean` is empty="mean". Only the GPU kernels use the four
// buffers from `packed` to `maxima`: here the backward pass recomputes what it needs.
using Attend = void(In query,  // [B or 1, H, Lq, d]
                    In key,    // [B or 1, H, Lk, d]
                    In value,  // [B, Lk, C]
                    In mask,   // [B, Lk, C or 1], bool
                    In seed,   // [1], int64
                    double scale, double dropout_p, bool mean,
                    Out out,  // [B, Lq, H, C]
                    Out packed, Out summary, Out stats, Out maxima);
// `grad` is [B, Lq, H, C]. Each result has its input's shape, or no elements if it is not needed.
using AttendBackward = void(In grad, In query, In key, In value, In mask, In seed, In packed,
                            In summary, In stats, In maxima, double scale, double dropout_p,
                            bool mean, bool for_query, bool for_key, bool for_value, Out query_grad,
                            Out key_grad, Out value_grad);
using EmbedSeries = void(In times,        // [B, Lk]
                         In query_times,  // [B or 1, Lq]
                         In frequencies,  // [E]
                         In phases,       // [E]
                         In value,        // [B, Lk, C], not read
                         In mask,         // [B, Lk, C or 1], bool, or absent
                         bool counts,
                         Out key_features,    // [B, Lk, E]
                         Out query_features,  // [B or 1, Lq, E]
                         Out count_features,  // [B, 1, 2 * C or 0]
                         Out live);           // [B, Lk], bool
// `parameter_grads` is [2, E]: the gradients of the frequencies and of the phases.
using EmbedSeriesBackward = void(In key_grad, In query_grad, In times, In query_times,
                                 In frequencies, In phases, In live, Out parameter_grads);
// fusemoe_kernels/ops/attention/encoder.py gives these shapes.
using Encode = void(In value, In times, In mask, In seed, In frequencies, In phases,
                    In query_weight, In query_bias, In key_weight, In output_weight, In output_bias,
                    In count_weight, int64_t queries, int64_t heads, double dropout_p, Out out,
                    Out key_features, Out query_features, Out count_features, Out live,
                    Out attended);
using EncodeBackward = void(In grad, In key_features, In query_features, In count_features, In live,
                            In attended, In value, In times, In mask, In seed, In frequencies,
                            In phases, In query_weight, In query_bias, In key_weight,
                            In output_weight, In output_bias, In count_weight, int64_t heads,
                            double dropout_p, bool for_value, Out value_grad, Out frequencies_grad,
                            Out phases_grad, Out query_weight_grad, Out query_bias_grad,
                            Out key_weight_grad, Out output_weight_grad, Out output_bias_grad,
                            Out count_weight_grad);

}  // namespace fk

FK_CPU_KERNEL(Attend attend)
FK_CPU_KERNEL(AttendBackward attend_backward)
FK_CPU_KERNEL(EmbedSeries embed_series)
FK_CPU_KERNEL(EmbedSeriesBackward embed_series_backward)
FK_CPU_KERNEL(Encode encode)
FK_CPU_KERNEL(EncodeBackward encode_backward)
