"""How the routing changes from one input to another."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from fusemoe_kernels.monitor.recording import Recording, record
from fusemoe_kernels.monitor.table import Table
from fusemoe_kernels.nn.modes import evaluating

Batch = Mapping[str, Any]


def shift(before: Recording, after: Recording) -> Table:
    """Tabulate how each expert's share of the gate weight differs between two recordings.

    Args:
        before: A recording of a model.
        after: Another recording of the same layers.

    Returns:
        A row for each layer and modality with tokens in both. Its column "moved" is the fraction of
        the weight that went to other experts.
    """
    old_rows = {(row["layer"], row["modality"]): row for row in before.usage("weight").rows}
    rows = []
    for new in after.usage("weight").rows:
        old = old_rows.get((new["layer"], new["modality"]))
        if old is None:
            raise ValueError(
                f"before and after must record the same layers, got {new['layer']!r} in one only"
            )
        if old["tokens"] > 0 and new["tokens"] > 0:
            changes = [b - a for a, b in zip(old["experts"], new["experts"], strict=True)]
            place = {"layer": new["layer"], "modality": new["modality"]}
            rows.append(place | {"moved": sum(map(abs, changes)) / 2, "experts": changes})
    return Table("Change in each expert's share of the gate weight", rows, signed=True)


def missing_shift(model: nn.Module, batches: Batch | Iterable[Batch]) -> Table:
    """Tabulate how the routing changes when each modality in turn is left out.

    Args:
        model: It is called as `model({name: ...})`, in eval mode and without gradients.
        batches: One dict of two or more modalities, or several such dicts.

    Returns:
        The rows of `shift`, with the modality that was left out in the column "missing".
    """
    listed = [batches] if isinstance(batches, Mapping) else list(batches)
    for batch in listed:
        if not isinstance(batch, Mapping):
            raise TypeError(f"batches must be dicts by modality, got {type(batch).__name__}")
        if len(batch) < 2:
            raise ValueError(f"a batch must hold two or more modalities, got {list(batch)}")

    def without(missing: str | None) -> Recording:
        with evaluating(model), record(model, per_sample=False) as recording:
            for batch in listed:
                model({name: given for name, given in batch.items() if name != missing})
        return recording

    complete = without(None)
    rows = [
        {"missing": name} | row
        for name in dict.fromkeys(name for batch in listed for name in batch)
        for row in shift(complete, without(name)).rows
    ]
    title = "Change in each expert's share of the gate weight when a modality is missing"
    return Table(title, rows, signed=True)
