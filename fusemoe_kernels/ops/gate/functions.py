"""The public operations."""

from fusemoe_kernels.ops.gate.reference import balance_loss, topk_gate, topk_select  # noqa: F401
