"""What the optimisers that exist already will train."""

import gc
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def optimized_ids(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of those of these tensors that a live optimiser holds."""
    ids = {id(tensor) for tensor in tensors}
    if not ids & _held():
        return set()
    gc.collect()  # an optimiser that was let go may linger in a cycle
    return ids & _held()


def _held() -> set[int]:
    """No tensor points back to its optimiser, so this looks through all objects."""
    optimizers = [x for x in gc.get_objects() if issubclass(type(x), Optimizer)]
    groups = [group for found in optimizers for group in vars(found).get("param_groups", ())]
    return {id(tensor) for group in groups for tensor in group["params"]}
