// The token kernels. fusemoe_kernels/ops/tokens/functions.py says what they compute.
#pragma once

#include <vector>

#include "cpu/isa.h"

namespace fk {

using Stack = void(In embeddings, const std::vector<Tensor>& encodings,
                   const std::vector<Tensor>& masks, int64_t length, Out x, Out present);
using StackBackward = void(In grad, In present, const std::vector<int64_t>& lengths,
                           const std::vector<Output>& grads);
using Pool = void(In x, const std::vector<bool>& means, Out features);
using PoolBackward = void(In grad, const std::vector<bool>& means,
                          const std::vector<int64_t>& shape, Out x_grad);
using Mix = void(In x, In weight, In scale1, In shift1, In scale2, In shift2, In seed, double eps,
                 double dropout_p, Out mixed, Out normed);
using MixBackward = void(In mixed_grad, In normed_grad, In mixed, In x, In weight, In scale1,
                         In shift1, In scale2, In shift2, In seed, double eps, double dropout_p,
                         Out x_grad, Out weight_grad, Out scale1_grad, Out shift1_grad,
                         Out scale2_grad, Out shift2_grad);

}  // namespace fk

FK_CPU_KERNEL(Stack stack)
FK_CPU_KERNEL(StackBackward stack_backward)
FK_CPU_KERNEL(Pool pool)
FK_CPU_KERNEL(PoolBackward pool_backward)
FK_CPU_KERNEL(Mix mix)
FK_CPU_KERNEL(MixBackward mix_backward)
