"""Stand-ins for the classes of FuseMoE's research code, mTAN and the FuseMoE tutorial.

A stand-in takes its original's constructor calls and checkpoints, starts from the same weights
under the same seed, and gives the same numbers up to rounding. It has the original's modules and
parameters under the same names, and the kernels read each expert's tensors where they lie.

On each call, a mixture checks that its experts are still as they were built. If one has a hook, an
adapter or another layer, or they differ in size, dtype, dropout rate or mode, it calls each expert
module on its rows. The gate and the routing stay fused, but the host then waits for a GPU's counts.

In every mixture an idle expert's gradient is 0, never None, and a tie between experts goes to the
lower index. A second derivative needs `fk.use_backend("reference")`.
"""

from fusemoe_kernels.compat import fusemoe, mtan, tutorial
from fusemoe_kernels.compat.swap.model import accelerate
from fusemoe_kernels.compat.swap.report import Report

__all__ = ["Report", "accelerate", "fusemoe", "mtan", "tutorial"]
