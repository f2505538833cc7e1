// The mixer's kernels. fusemoe_kernels/ops/mixer/functions.py says what they compute.
//
// x, mixed, normed   [M, Lq, B, D], in one dtype. A sample's M * Lq tokens form G groups of T.
// weight             [G, T, T]
// scales and shifts  [D], of the LayerNorms before and after the product
// seed               an int64 scalar, or absent without dropout
// A gradient has the shape and dtype of its tensor.
#pragma once

#include "cpu/isa.h"

namespace fk {

using Mix = void(In x, In weight, In before_scale, In before_shift, In after_scale, In after_shift,
                 In seed, double eps, double dropout_p, Out mixed, Out normed);
using MixBackward = void(In mixed_grad, In normed_grad, In mixed, In x, In weight, In before_scale,
                         In before_shift, In after_scale, In after_shift, In seed, double eps,
                         double dropout_p, Out x_grad, Out weight_grad, Out before_scale_grad,
                         Out before_shift_grad, Out after_scale_grad, Out after_shift_grad);

}  // namespace fk

FK_CPU_KERNEL(Mix mix)
FK_CPU_KERNEL(MixBackward mix_backward)
