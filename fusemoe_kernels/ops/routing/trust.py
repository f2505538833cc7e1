"""Kernels follow a plan's indices blindly, so a plan that `route` did not make is checked first.

A plan is trusted for as long as it holds the same five tensors and none of them is written to.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fusemoe_kernels.ops.routing.plan import RoutingPlan
from fusemoe_kernels.runtime.backend import exporting
from fusemoe_kernels.runtime.checks import check_same
from fusemoe_kernels.runtime.kernel_op import NAMESPACE
from fusemoe_kernels.runtime.private import assert_on_device, write_counts

# The fields' ids -> their write counts, and references that drop the entry when one of them dies.
_trusted: dict[tuple[int, ...], tuple[list[int], list[Any]]] = {}


def trust(plan: RoutingPlan) -> RoutingPlan:
    """Vouch for a plan that `route` made, or that was derived from a checked one."""
    if not is_compiling():
        _trust(plan)
    elif not exporting():
        torch.ops.fusemoe_kernels.trust_plan(list(plan))
    return plan


def check_contents(plan: RoutingPlan, *, by_expert: bool = True) -> None:
    """The fields agree with each other. `check_plan` must have passed their shapes and types.

    Without `by_expert` only `slots` and `choices` count, which is all that moving rows reads.
    """
    if not is_compiling():
        _check_contents(plan, by_expert)
    elif not exporting():
        torch.ops.fusemoe_kernels.check_plan_contents(list(plan), by_expert)


def check_padded(plan: RoutingPlan, capacity: int) -> None:
    """A packed plan may have as many rows as a padded one, and only its offsets tell."""
    rows = capacity * plan.counts.shape[0]
    check_same("number of rows", "plan", plan.num_rows, "capacity", rows)
    if not exporting():
        even = (plan.offsets.diff() == capacity).all()
        _require(even, "with capacity, plan must come from fk.route(..., padded=True)")


def _trust(fields: Sequence[Tensor]) -> None:
    if (writes := write_counts(fields)) is not None:
        key = tuple(map(id, fields))
        forget = functools.partial(_trusted.pop, key)
        _trusted[key] = writes, list(map(weakref.ref, fields, repeat(forget)))


def _check_contents(fields: Sequence[Tensor], by_expert: bool) -> None:
    entry = _trusted.get(tuple(map(id, fields)))
    if entry is not None and entry[0] == write_counts(fields):
        return
    for holds, rule in _rules(RoutingPlan(*fields), by_expert):
        _require(
            holds,
            f"{rule}, as they do from fk.route. To drop or move choices, change their indices "
            "(-1 asks for nothing) and call fk.route again",
        )
    if by_expert:
        _trust(fields)


def _require(holds: Tensor, message: str) -> None:
    if is_compiling() or not holds.is_cpu or type(holds) is not Tensor:  # traced, or on a GPU
        assert_on_device(holds, message)
    elif not holds:
        raise ValueError(message)


def _rules(plan: RoutingPlan, by_expert: bool) -> Iterator[tuple[Tensor, str]]:
    slots, indices, counts, offsets, choices = plan
    slots = slots.flatten()
    paired = _point_back(slots, choices) & _point_back(choices, slots)
    yield paired, "plan.slots and plan.choices must pair each kept choice with a row of its own"
    if not by_expert:
        return
    rows = torch.arange(plan.num_rows, device=slots.device)
    owners = torch.bucketize(rows, offsets[1:].contiguous(), right=True)  # E past the last expert
    used = rows - offsets[owners] < F.pad(counts, (0, 1))[owners]
    inside = (offsets[0] == 0) & ((offsets >= 0) & (offsets <= plan.num_rows)).all()
    in_order = ((counts >= 0) & (counts <= offsets.diff())).all()
    covered = inside & in_order & (used == (choices >= 0)).all()
    yield covered, "plan.counts and plan.offsets must give the experts exactly the used rows"
    named = (indices.flatten() == _look_up(owners, slots)).all()
    yield named, "plan.indices must name the experts that own the rows in plan.slots"


def _point_back(places: Tensor, inverse: Tensor) -> Tensor:
    """Whether inverse[places[i]] is i, wherever places[i] is not -1."""
    numbers = torch.arange(places.shape[0], device=places.device)
    return ((places == -1) | (_look_up(inverse, places) == numbers)).all()


def _look_up(table: Tensor, places: Tensor) -> Tensor:
    """table[places], with -1 for a place outside it."""
    return F.pad(table, (1, 1), value=-1)[places.clamp(-1, table.shape[0]) + 1]


# The compiler runs composite operators while it traces, on tensors that count writes as real ones
# do. So a graph holds the check for a plan that comes in or is edited, and nothing for its own.
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_library.define("trust_plan(Tensor[] fields) -> ()")
_library.impl("trust_plan", _trust, "CompositeImplicitAutograd")
_library.define("check_plan_contents(Tensor[] fields, bool by_expert) -> ()")
_library.impl("check_plan_contents", _check_contents, "CompositeImplicitAutograd")
