"""Sharing the folds of a run among the processes of `torchrun`."""

import contextlib
import datetime
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

type Group = "dist.ProcessGroup | None"

# A rank with fewer folds waits while another trains a whole one. torchrun notices a dead rank.
LONGEST_WAIT = datetime.timedelta(days=30)


@contextlib.contextmanager
def torchrun_group() -> Iterator[Group]:
    """All ranks if `torchrun` started this process, and otherwise None."""
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield None
        return
    # Only finished weights travel, once, so Gloo serves on GPUs too, and ranks may share a card.
    dist.init_process_group("gloo", timeout=LONGEST_WAIT)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def default_device(device: torch.device | str | None) -> torch.device:
    """A GPU if there is one and none is named. Under `torchrun` ranks take the cards in turn."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device) == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device(device)


def is_first(group: Group) -> bool:
    """Whether this is the rank that prints and writes."""
    return group is None or group.rank() == 0


def own_share(count: int, group: Group) -> range:
    """Which of `count` jobs are this rank's."""
    return range(count) if group is None else range(group.rank(), count, group.size())


def gather(own: Any, group: Group) -> list[Any]:
    """Each rank's object, on every rank."""
    if group is None:
        return [own]
    objects = [None] * group.size()
    dist.all_gather_object(objects, own, group)
    return objects
