"""Recording a model's routing, and the summaries of a recording."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusemoe_kernels.data.cells import read_numbers
from fusemoe_kernels.monitor.table import Table
from fusemoe_kernels.monitor.tally import Tally, add_observation
from fusemoe_kernels.nn.moe.observation import Observation, observers
from fusemoe_kernels.runtime.checks import check_choice, check_number, to_python


class Problem(NamedTuple):
    """An expert that is idle, or onto which the routing has collapsed. It prints as a sentence.

    Attributes:
        kind: "idle" or "collapsed".
        layer: The layer's name in the model.
        pool: The modality that owns the expert's pool, or "" if all modalities share it.
        expert: The expert's number in its pool.
        chosen: The fraction of the pool's tokens that chose it, before any capacity.
        weight: Its fraction of the pool's gate weight.
    """

    kind: str
    layer: str
    pool: str
    expert: int
    chosen: float
    weight: float

    def __str__(self) -> str:
        place = f"{self.layer} ({self.pool})" if self.pool else self.layer
        state = "is idle" if self.kind == "idle" else "has collapsed the routing onto itself"
        return (
            f"{place}: expert {self.expert} {state}, with {self.chosen:.1%} of the tokens "
            f"and {self.weight:.1%} of the weight"
        )


class Recording:
    """The routing that `record` has seen, summed over calls.

    Printing it shows `usage()` and `problems()`. The summaries wait for the device, so call them
    after the loop that you record.

    Args:
        per_sample: Whether each sample's weights are kept, as in `record`.
    """

    def __init__(self, per_sample: bool) -> None:
        self.per_sample = per_sample
        self.layers: dict[str, dict[str, Tally]] = {}  # by layer, then by modality

    def usage(self, by: str = "choices") -> Table:
        """Tabulate each expert's share of the work, for each layer and modality.

        Args:
            by: "choices" counts the choices that the expert served, and "weight" sums their
                weights.

        Returns:
            A table with the further columns "tokens", and "dropped": the fraction of the choices
            that found no place.
        """
        check_choice("by", by, ("choices", "weight"))
        rows = []
        for layer, modality, tally in self._tallies():
            asked, served = _on_host(tally.asked), _on_host(tally.served)
            rows.append(
                {
                    "layer": layer,
                    "modality": modality,
                    "tokens": int(tally.tokens),
                    "dropped": float((asked.sum() - served.sum()) / asked.sum().clamp_min(1)),
                    "experts": _shares(served if by == "choices" else _on_host(tally.weight)),
                }
            )
        return Table(f"Each expert's share of the {'gate weight' if by == 'weight' else by}", rows)

    def by_class(self, labels: Tensor | Sequence[int], names: Sequence[str] | None = None) -> Table:
        """Tabulate each expert's share of the gate weight within each class.

        A sample is an entry of the first axis of a layer's input. For time-major input, set
        `layer.batch_dim = 1` before you record.

        Args:
            labels: A class number for each recorded sample, in the order of the calls.
            names: What to show for class c, as `names[c]`.

        Returns:
            A table with the further columns "class" and "samples".

        Raises:
            ValueError: If the recording was made with `per_sample=False`.
        """
        if not self.per_sample:
            raise ValueError("by_class needs a recording with per_sample=True, got False")
        classes = _class_numbers(labels, names)
        rows = []
        for layer, modality, tally in self._tallies():
            weights = torch.cat([_on_host(call) for call in tally.samples])
            if len(weights) == 0:  # the modality never came
                continue
            if len(weights) != len(classes):
                raise ValueError(
                    f"labels must have one entry for each of the {len(weights)} samples that "
                    f"{f'{layer} {modality}'.strip()} saw, got {len(classes)}"
                )
            for number in classes.unique().tolist():
                own = weights[classes == number]
                rows.append(
                    {
                        "layer": layer,
                        "modality": modality,
                        "class": number if names is None else to_python(names[number]),
                        "samples": len(own),
                        "experts": _shares(own.sum(0)),
                    }
                )
        return Table("Each expert's share of the gate weight, by class", rows)

    def problems(self, *, idle: float = 0.1, collapsed: float = 0.8) -> list[Problem]:
        """Find the idle and the collapsed experts of each pool, judged over all its modalities.

        Two figures count for each expert: the fraction of the tokens that chose it, before any
        capacity, and its share of the gate weight. Either one is enough.

        Args:
            idle: An expert is idle below this multiple of an even share.
            collapsed: The routing has collapsed onto an expert that is past this fraction of the
                way from an even share to 100%.

        Returns:
            One entry for each such expert.
        """
        check_number("idle", idle, 0, 1)
        check_number("collapsed", collapsed, 0, 1)
        pools: dict[tuple[str, str], list[Tally]] = {}
        for layer, _, tally in self._tallies():
            pools.setdefault((layer, tally.pool), []).append(tally)
        found = []
        for (layer, pool), tallies in pools.items():
            tokens = sum(int(tally.tokens) for tally in tallies)
            if tokens == 0:
                continue
            chosen = (torch.stack([_on_host(t.asked) for t in tallies]).sum(0) / tokens).tolist()
            weight = _shares(torch.stack([_on_host(t.weight) for t in tallies]).sum(0))
            evens = [sum(fractions) / len(fractions) for fractions in (chosen, weight)]
            for expert, own in enumerate(zip(chosen, weight, strict=True)):
                pairs = list(zip(own, evens, strict=True))
                if any(x < idle * even for x, even in pairs):
                    found.append(Problem("idle", layer, pool, expert, *own))
                elif any(x > even + collapsed * (1 - even) for x, even in pairs):
                    found.append(Problem("collapsed", layer, pool, expert, *own))
        return found

    def __str__(self) -> str:
        if not self.layers:
            return "(nothing recorded)"
        problems = [str(problem) for problem in self.problems()]
        return "\n".join([str(self.usage()), *(problems or ["No expert is idle or collapsed."])])

    def _tallies(self) -> list[tuple[str, str, Tally]]:
        if not self.layers:
            raise ValueError(
                "nothing was recorded: call a model with MoE layers inside `with record(model)`"
            )
        return [(layer, *item) for layer, own in self.layers.items() for item in own.items()]


@contextlib.contextmanager
def record(model: nn.Module, *, per_sample: bool = True) -> Iterator[Recording]:
    """Record the routing of every MoE layer in a model, for the length of a `with` block.

    It sees the layers of `fk.nn`, the stand-ins of `fk.compat` and transformers' experts on the
    "fusemoe" backend, in training and in eval mode. Results and gradients do not change, and
    nothing waits for the device. Masked tokens, a checkpoint's recomputation and the replay of a
    CUDA graph are not counted. Compiled models run eagerly inside the block. Each process records
    its own tokens.

    Args:
        model: Any module that holds such layers.
        per_sample: Keep a number for each sample, modality and expert, which `by_class` needs.
            Without them, the memory does not grow with the calls.

    Yields:
        The recording, which fills as the model is called.
    """
    recording = Recording(per_sample)

    def observe(layer: str, seen: Observation) -> None:
        add_observation(recording.layers.setdefault(layer, {}), seen, per_sample)

    with observing(model, observe):
        yield recording


@contextlib.contextmanager
def observing(model: nn.Module, observe: Callable[[str, Observation], None]) -> Iterator[None]:
    """Pass each call of the model's MoE layers to `observe`, with the layer's name."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    names = {
        layer: ".".join(part for part in name.split(".") if part != "_orig_mod")
        or type(layer).__name__
        for name, layer in model.named_modules()
    }

    def observer(layer: nn.Module, seen: Observation) -> None:
        if layer in names:
            observe(names[layer], seen)

    observers.append(observer)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        observers.remove(observer)


def _on_host(x: Tensor | int) -> Tensor:
    return torch.as_tensor(x).cpu().double()


def _shares(amounts: Tensor) -> list[float]:
    total = amounts.sum()
    return (amounts if total == 0 else amounts / total).tolist()


def _class_numbers(labels: Any, names: Sequence[str] | None) -> Tensor:
    given = read_numbers("labels", labels, torch.float64, "cpu").detach()
    given = given[:, 0] if given.shape[1:] == (1,) else given
    if given.ndim != 1:
        raise ValueError(f"labels must have shape [samples], got {list(given.shape)}")
    classes = given.long()
    if (classes != given).any():
        raise ValueError(f"labels must be whole class numbers, got {given[classes != given][0]}")
    if names is not None and ((classes < 0) | (classes >= len(names))).any():
        raise ValueError(
            f"names must have an entry for each class in labels, got {len(names)} names "
            f"for the classes {classes.unique().tolist()}"
        )
    return classes
