"""What the optimisers that exist already will train."""

import gc

from torch.optim import Optimizer


def optimized_tensors() -> set[int]:
    """The ids of the tensors that any live optimiser holds. No tensor points back to its own."""
    if not _optimizers():
        return set()
    gc.collect()  # one that was let go may linger in a cycle
    groups = [group for found in _optimizers() for group in vars(found).get("param_groups", ())]
    return {id(tensor) for group in groups for tensor in group["params"]}


def _optimizers() -> list[Optimizer]:
    return [x for x in gc.get_objects() if issubclass(type(x), Optimizer)]
