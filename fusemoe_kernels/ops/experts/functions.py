"""The public operations."""

from fusemoe_kernels.ops.experts.reference import expert_ffn, grouped_linear  # noqa: F401
