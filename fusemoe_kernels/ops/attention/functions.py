"""The public operations."""

from fusemoe_kernels.ops.attention.reference import mtand_attention  # noqa: F401
