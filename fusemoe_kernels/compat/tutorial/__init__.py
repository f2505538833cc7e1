"""Stand-ins for the classes and functions of the FuseMoE tutorial."""

from fusemoe_kernels.compat.tutorial.classifier import FuseMoEForClassification
from fusemoe_kernels.compat.tutorial.encoders import (
    IrregularTimeEncoder,
    MultimodalEncoderWithMissing,
)
from fusemoe_kernels.compat.tutorial.mixture import (
    LaplaceGating,
    SeparatedRouterMoELayer,
    load_balancing_loss,
    topk_routing_with_capacity,
)

__all__ = [
    "FuseMoEForClassification",
    "IrregularTimeEncoder",
    "LaplaceGating",
    "MultimodalEncoderWithMissing",
    "SeparatedRouterMoELayer",
    "load_balancing_loss",
    "topk_routing_with_capacity",
]
