"""Scaling of values and times that outliers and constant channels do not break."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Batch, cell_mask, columns_of
from fusemoe_kernels.data.times import narrow_times
from fusemoe_kernels.runtime.checks import to_python

FORMAT = 2  # format 1 has no "format" or "columns", and clips times to its range
CLIP = 3.0  # in standard deviations
KNOTS = 129
# A time can be an outlier only this many 10%-to-90% ranges beyond that range.
TIME_FENCE = 10.0


class Scaler:
    """Maps each channel to a standard normal by rank, clipped at ±3, and times to [0, 1].

    Make one with `Scaler.fit(inputs)` and call it on batches from `collate`. Ranks ignore how far
    an outlier lies. A channel that was constant or never observed in the fit always gives 0.
    Times beyond the fitted range keep their order, and grow only logarithmically.
    `Scaler(scaler.state_dict())` is the same scaler.
    """

    def __init__(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        # By modality: "knots" [C, KNOTS] are rising values, "scores" [C, KNOTS] what they become,
        # a series has "time_range" [2], and "columns" names the channels that came from a table.
        # The order is kept, since weights of format 1 stack their modalities in it.
        _check_state(state)
        self._state = {name: dict(tables) for name, tables in state.items()}

    @classmethod
    def fit(cls, inputs: Mapping[str, Sequence[Tensor]]) -> "Scaler":
        """Fit to the observed cells of `collate(training_records)`."""
        _check_batch(inputs)
        state, columns = {}, columns_of(inputs)
        for name in sorted(inputs, key=str):
            values, *times, mask = (tensor.detach().cpu() for tensor in inputs[name])
            mask = cell_mask(values, mask)
            cells = zip(values.flatten(0, -2).T, mask.flatten(0, -2).T, strict=True)
            knots, scores = zip(*(_fit_channel(row[seen]) for row, seen in cells), strict=True)
            tables: dict[str, Any] = {"knots": torch.stack(knots), "scores": torch.stack(scores)}
            if times:
                tables["time_range"] = _fit_times(times[0][mask.any(2)])
            if name in columns:
                tables["columns"] = columns[name]
            state[to_python(name)] = tables | {"format": torch.tensor(FORMAT)}
        return cls(state)

    def __call__(self, inputs: Mapping[str, Sequence[Tensor]]) -> Batch:
        """The same batch, scaled, with 0 under the mask and the dtypes that `collate` gives."""
        _check_batch(inputs)
        for name, columns in columns_of(inputs).items():
            if columns != (fitted := self._state.get(name, {}).get("columns", columns)):
                raise ValueError(
                    f"inputs[{name!r}] must have the columns {fitted} in this order, "
                    f"as in the fit, got {columns}"
                )
        return {name: self._scale(name, *entry) for name, entry in inputs.items()}

    def state_dict(self) -> dict[str, dict[str, Any]]:
        """Tensors and names by modality, which `torch.load(..., weights_only=True)` reads."""
        return {name: dict(tables) for name, tables in self._state.items()}

    @property
    def channels(self) -> dict[str, int]:
        """The number of channels of each modality, sorted by name in the fit: for `FuseMoE`."""
        return {name: len(tables["knots"]) for name, tables in self._state.items()}

    @property
    def static(self) -> list[str]:
        """The fitted modalities that have no times: `FuseMoE`'s `static`."""
        return [name for name, tables in self._state.items() if "time_range" not in tables]

    def __repr__(self) -> str:
        return f"Scaler({self.channels})"

    def _scale(self, name: str, values: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        *times, mask = rest
        if name not in self._state:
            raise ValueError(f"inputs has {name!r}, but the scaler knows {list(self._state)}")
        tables = self._state[name]
        knots, scores = tables["knots"].to(values.device), tables["scores"].to(values.device)
        is_series = "time_range" in tables
        if values.shape[-1] != len(knots) or bool(times) != is_series:
            raise ValueError(
                f"inputs[{name!r}] must have values of shape [B, {'L, ' * is_series}{len(knots)}] "
                f"as in the fit, got {list(values.shape)}"
            )
        seen = cell_mask(values, mask)
        steps = seen.any(-1)  # most of a padded batch is padding
        scaled = torch.zeros_like(values, dtype=torch.float32)
        scaled[steps] = _interpolate(values[steps].T, knots, scores).T.where(seen[steps], 0)
        if not times:
            return scaled, mask
        start, end = tables["time_range"].to(values.device)
        span = torch.where(end > start, end - start, 1.0)
        if "format" not in tables:
            return scaled, ((times[0] - start) / span).clamp(0, 1).float().where(steps, 0), mask
        return scaled, narrow_times(_tame((times[0].double() - start) / span), steps), mask


def _check_state(state: object) -> None:
    expected = "state must be a Scaler's state_dict(); for a new scaler, call Scaler.fit(inputs)"
    if not isinstance(state, Mapping):
        raise TypeError(f"{expected}. Got {type(state).__name__}")
    for name, tables in state.items():
        if not isinstance(tables, Mapping) or not {"knots", "scores"} <= tables.keys():
            raise ValueError(f"{expected}. Got no knots and scores under {name!r}")
        if tables.get("format", 1) > FORMAT:
            raise ValueError(
                f"state has format {int(tables['format'])}, and this version reads up to "
                f"{FORMAT}; upgrade fusemoe-kernels"
            )


def _check_batch(inputs: object) -> None:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict from collate, got {type(inputs).__name__}")
    for name, entry in inputs.items():
        shapes = [
            list(part.shape) if isinstance(part, Tensor) else type(part).__name__
            for part in (entry if isinstance(entry, tuple | list) else [entry])
        ]
        match shapes:
            case [[b, length, c], times, mask] if times == [b, length] and mask in (
                [b, length, c],
                [b, length, 1],
                [b, length],
            ):
                pass
            case [[b, c], mask] if mask in ([b, c], [b, 1], [b]):
                pass
            case _:
                raise ValueError(
                    f"inputs[{name!r}] must be (values [B, L, C], times [B, L], mask) or "
                    f"(values [B, C], mask), as collate gives them, got {shapes}"
                )


def _sorted_finite(numbers: Tensor) -> Tensor:
    return numbers[numbers.isfinite()].sort().values


def _fit_channel(observed: Tensor) -> tuple[Tensor, Tensor]:
    """Knots at even steps of the normal scale. Tied values share their middle rank."""
    ordered = _sorted_finite(observed.float())
    if not len(ordered):
        return torch.zeros(KNOTS), torch.zeros(KNOTS)
    shares = torch.special.ndtr(torch.linspace(-CLIP, CLIP, KNOTS, dtype=torch.float64))
    places = (shares * len(ordered)).long()
    # The ends are the extremes, so that the rarest value of a flag is a knot too.
    places[0], places[-1] = 0, len(ordered) - 1
    knots = ordered[places]
    ranks = torch.searchsorted(ordered, knots) + torch.searchsorted(ordered, knots, right=True)
    scores = torch.special.ndtri(ranks.double() / (2 * len(ordered)))
    return knots, scores.clamp(-CLIP, CLIP).float()


def _fit_times(observed: Tensor) -> Tensor:
    """The first and the last time that is no outlier, in float64."""
    ordered = _sorted_finite(observed.double())
    if not len(ordered):
        return torch.tensor([0.0, 1.0], dtype=torch.float64)
    tenth = len(ordered) // 10
    low, high = ordered[tenth], ordered[-1 - tenth]
    if high == low:
        return ordered[[0, -1]]
    return torch.stack([-_last_time(-ordered.flip(0), -high, -low), _last_time(ordered, low, high)])


def _last_time(ordered: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The last time before the outliers, where most times lie from `low` to `high`.

    Outliers lie past the fence, and after a gap that is longer than all the times before it. So a
    typing error is one, and a long record among many short ones is not.
    """
    ordered = ordered[ordered >= high]
    past_fence = ordered[1:] > high + TIME_FENCE * (high - low)
    before_gaps = ordered[:-1][past_fence & (ordered.diff() > ordered[:-1] - low)]
    return before_gaps[0] if len(before_gaps) else ordered[-1]


def _tame(times: Tensor) -> Tensor:
    """Times in [0, 1] as they are. The others keep their order, but stay near."""
    inside = times.clamp(0, 1)
    beyond = times - inside
    return inside + beyond.abs().log1p().copysign(beyond)


def _interpolate(values: Tensor, knots: Tensor, scores: Tensor) -> Tensor:
    """Map values [C, N] piecewise linearly through (knots, scores), and level beyond them."""
    values, knots = values.double().contiguous(), knots.double()  # so that no gap overflows
    right = torch.searchsorted(knots, values).clamp_(1, KNOTS - 1)
    left = right - 1
    start, gap = knots.gather(1, left), knots.diff().gather(1, left)
    share = ((values - start) / gap.where(gap > 0, 1)).clamp_(0, 1)
    return scores.gather(1, left).lerp_(scores.gather(1, right), share.float())
