// The attention kernels' signatures. fusemoe_kernels/ops/attention/kernels.py gives the shapes.
#pragma once

#include "cpu/isa.h"

namespace fk {

// Only the GPU kernels use `packed`, `summary` and `stats`; here the backward pass recomputes.
using Attend = void(In query, In key, In value, In mask, In seed, double scale, double dropout_p,
                    bool mean, Out out, Out packed, Out summary, Out stats);
// A gradient that is not needed has no elements.
using AttendBackward = void(In grad, In query, In key, In value, In mask, In seed, In packed,
                            In summary, In stats, double scale, double dropout_p, bool mean,
                            bool for_query, bool for_key, bool for_value, Out query_grad,
                            Out key_grad, Out value_grad);
using EmbedSeries = void(In times, In query_times, In frequencies, In phases, In value, In mask,
                         bool counts, Out key_features, Out query_features, Out count_features,
                         Out live);
using EmbedSeriesBackward = void(In key_grad, In query_grad, In times, In query_times,
                                 In frequencies, In phases, In live, Out waves_grad);

}  // namespace fk

FK_CPU_KERNEL(Attend attend)
FK_CPU_KERNEL(AttendBackward attend_backward)
FK_CPU_KERNEL(EmbedSeries embed_series)
FK_CPU_KERNEL(EmbedSeriesBackward embed_series_backward)
