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

}  // namespace fk

FK_CPU_KERNEL(Attend attend)
FK_CPU_KERNEL(AttendBackward attend_backward)
