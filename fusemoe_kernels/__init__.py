"""Fused CUDA, Triton and CPU kernels for FuseMoE."""

from fusemoe_kernels import compat, data, distributed, monitor, nn, reference, training
from fusemoe_kernels.compat import accelerate
from fusemoe_kernels.ops.attention.functions import mtand_attention
from fusemoe_kernels.ops.experts.functions import expert_ffn, grouped_linear
from fusemoe_kernels.ops.gate.functions import balance_loss, topk_gate, topk_select
from fusemoe_kernels.ops.gate.gating import Gating
from fusemoe_kernels.ops.routing.functions import combine, combine_log_mixture, dispatch, route
from fusemoe_kernels.ops.routing.plan import RoutingPlan, expert_capacity
from fusemoe_kernels.runtime.backend import use_backend

__all__ = [
    "Gating",
    "RoutingPlan",
    "accelerate",
    "balance_loss",
    "combine",
    "combine_log_mixture",
    "compat",
    "data",
    "dispatch",
    "distributed",
    "expert_capacity",
    "expert_ffn",
    "grouped_linear",
    "monitor",
    "mtand_attention",
    "nn",
    "reference",
    "route",
    "topk_gate",
    "topk_select",
    "training",
    "use_backend",
]
