#pragma once

#include "cpu/isa.h"
#include "routing.h"

FK_CPU_KERNEL(PlanRoutes plan_routes)
FK_CPU_KERNEL(GatherRows gather_rows)
FK_CPU_KERNEL(SumChoices sum_choices)
FK_CPU_KERNEL(SumChoicesBackward sum_choices_backward)
FK_CPU_KERNEL(LogMixture log_mixture)
FK_CPU_KERNEL(LogMixtureBackward log_mixture_backward)
