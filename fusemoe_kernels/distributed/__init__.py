"""Expert parallelism on torch.distributed."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusemoe_kernels.distributed.centroids import share_centroids
    from fusemoe_kernels.distributed.experts import ShardedExperts
    from fusemoe_kernels.distributed.gradients import GradScaler, clip_grad_norm_
    from fusemoe_kernels.distributed.sharding import expert_parallel

__all__ = ["GradScaler", "ShardedExperts", "clip_grad_norm_", "expert_parallel", "share_centroids"]

# DTensor is slow to import, and some builds of torch lack it, so each name loads on first use.
_MODULES = {
    "GradScaler": "gradients",
    "ShardedExperts": "experts",
    "clip_grad_norm_": "gradients",
    "expert_parallel": "sharding",
    "share_centroids": "centroids",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
