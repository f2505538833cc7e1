// The CUDA kernels' entry points. They queue their work on a stream and do not wait for it.
#pragma once

#include <string>

#include "routing.h"

namespace fk::cuda {

// Makes this thread's kernels run on that device and cudaStream_t.
void use_stream(int device, uintptr_t stream);

// Why these kernels cannot run on that device, or nothing.
std::string probe(int device);

PlanRoutes plan_routes;
GatherRows gather_rows;
SumChoices sum_choices;
SumChoicesBackward sum_choices_backward;
LogMixture log_mixture;
LogMixtureBackward log_mixture_backward;

}  // namespace fk::cuda
