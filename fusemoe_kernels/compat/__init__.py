"""Stand-ins for the classes of FuseMoE's research code, mTAN and the FuseMoE tutorial."""

from fusemoe_kernels.compat import fusemoe, mtan, tutorial
from fusemoe_kernels.compat.swap.model import accelerate
from fusemoe_kernels.compat.swap.report import Report

__all__ = ["Report", "accelerate", "fusemoe", "mtan", "tutorial"]
