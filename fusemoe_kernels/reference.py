"""The plain PyTorch twin of each operation, with the same signature."""

from fusemoe_kernels.ops.attention.reference import mtand_attention
from fusemoe_kernels.ops.experts.reference import expert_ffn, grouped_linear
from fusemoe_kernels.ops.gate.reference import balance_loss, topk_gate, topk_select
from fusemoe_kernels.ops.routing.plan import expert_capacity
from fusemoe_kernels.ops.routing.reference import combine, combine_log_mixture, dispatch, route

__all__ = [
    "balance_loss",
    "combine",
    "combine_log_mixture",
    "dispatch",
    "expert_capacity",
    "expert_ffn",
    "grouped_linear",
    "mtand_attention",
    "route",
    "topk_gate",
    "topk_select",
]
