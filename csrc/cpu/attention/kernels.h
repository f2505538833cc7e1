// The attention kernels' signatures. fusemoe_kernels/ops/attention/operators.py gives the shapes.
#pragma once

#include "cpu/isa.h"

namespace fk {

// Only the GPU kernels use the four buffers after `out`; here the backward pass recomputes.
using Attend = void(In query, In key, In value, In mask, In seed, double scale, double dropout_p,
                    bool mean, Out out, Out packed, Out summary, Out stats, Out peaks);
// A gradient that is not needed has no elements.
using AttendBackward = void(In grad, In query, In key, In value, In mask, In seed, In packed,
                            In summary, In stats, In peaks, double scale, double dropout_p, bool mean,
                            bool for_query, bool for_key, bool for_value, Out query_grad,
                            Out key_grad, Out value_grad);
using EmbedSeries = void(In times, In query_times, In frequencies, In phases, In value, In mask,
                         bool counts, Out key_features, Out query_features, Out count_features,
                         Out live);
using EmbedSeriesBackward = void(In key_grad, In query_grad, In times, In query_times,
                                 In frequencies, In phases, In live, Out waves_grad);
// fusemoe_kernels/ops/attention/encoder.py gives these shapes.
using Encode = void(In value, In times, In grid, In mask, In seed, In frequencies, In phases,
                    In query_weight, In query_bias, In key_weight, In output_weight, In output_bias,
                    In count_weight, int64_t heads, double dropout_p, Out out, Out key_features,
                    Out query_features, Out count_features, Out live, Out attended);
using EncodeBackward = void(In grad, In key_features, In query_features, In count_features, In live,
                            In attended, In value, In times, In grid, In mask, In seed,
                            In frequencies, In phases, In query_weight, In query_bias,
                            In key_weight, In output_weight, In output_bias, In count_weight,
                            int64_t heads, double dropout_p, bool for_value, Out value_grad,
                            Out frequencies_grad, Out phases_grad, Out query_weight_grad,
                            Out query_bias_grad, Out key_weight_grad, Out output_weight_grad,
                            Out output_bias_grad, Out count_weight_grad);

}  // namespace fk

FK_CPU_KERNEL(Attend attend)
FK_CPU_KERNEL(AttendBackward attend_backward)
FK_CPU_KERNEL(EmbedSeries embed_series)
FK_CPU_KERNEL(EmbedSeriesBackward embed_series_backward)
FK_CPU_KERNEL(Encode encode)
FK_CPU_KERNEL(EncodeBackward encode_backward)
