"""Scaling of values and times that outliers and constant channels do not break."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Batch, cell_mask, check_batch, columns_of
from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.times import narrow_times
from fusemoe_kernels.runtime.checks import to_python

FORMAT = 2  # format 1 has no "format" or "columns", and clips times to its range
CLIP = 3.0  # in standard deviations
KNOTS = 129
# A time can be an outlier only this many 10%-to-90% ranges beyond that range.
TIME_FENCE = 10.0


class Scaler:
    """Maps each channel to a standard normal by rank, clipped at ±3, and times to [0, 1].

    Make one with `Scaler.fit` on the training data, and call it on every batch. It is not a
    module, so casting a model to 16 bits leaves it exact.

    | Input | Result |
    |---|---|
    | a value | the normal score of its rank in its channel; ties share their middle rank |
    | an outlier, such as a pH of 735 | ±3, without moving the other values |
    | a channel that was constant or never observed in the fit | 0; its mask is kept |
    | a time | mapped linearly from its modality's fitted range to [0, 1] |
    | a time at d ranges beyond that range | 1 + log(1 + d), or -log(1 + d) before it |

    The fitted range leaves out a stray time: one that lies ten 10%-to-90% ranges beyond that
    range, after a gap longer than the times before it span.

    Args:
        state: What `state_dict` gave. A state from 0.2.1 or earlier keeps the order of modalities,
            and the times clipped to [0, 1], that its model was trained with.
    """

    def __init__(self, state: Mapping[str, Mapping[str, Any]]) -> None:
        # By modality: "knots" [C, KNOTS] are rising values, "scores" [C, KNOTS] what they become,
        # a series has "time_range" [2], and "columns" names the channels that came from a table.
        # The order is kept, since weights of format 1 stack their modalities in it.
        _check_state(state)
        self._state = {name: dict(tables) for name, tables in state.items()}

    @classmethod
    def fit(cls, inputs: Mapping[str, Sequence[Tensor]] | Samples) -> Scaler:
        """Fit to the observed cells of the training data.

        Args:
            inputs: A batch from `collate`, or `Samples`. A step that several samples share counts
                once, and one that none of them sees does not count.
        """
        if not isinstance(inputs, Samples):
            check_batch(inputs)
            if not inputs:
                return cls({})
            inputs = Samples.from_batch(inputs)
        state = {}
        for name in sorted(inputs.modalities, key=str):
            steps = inputs.modalities[name]
            seen = steps.seen()
            cells = zip(steps.values.cpu().T, steps.mask.cpu().T, strict=True)
            fitted = (_fit_channel(row[observed & seen]) for row, observed in cells)
            knots, scores = zip(*fitted, strict=True)
            tables: dict[str, Any] = {"knots": torch.stack(knots), "scores": torch.stack(scores)}
            if steps.times is not None:
                tables["time_range"] = _fit_times(steps.seen_times())
            if steps.columns:
                tables["columns"] = steps.columns
            state[to_python(name)] = tables | {"format": torch.tensor(FORMAT)}
        return cls(state)

    @overload
    def __call__(self, inputs: Samples) -> Samples: ...
    @overload
    def __call__(self, inputs: Mapping[str, Sequence[Tensor]]) -> Batch: ...
    def __call__(self, inputs: Mapping[str, Sequence[Tensor]] | Samples) -> Batch | Samples:
        """Scale values and times.

        Args:
            inputs: A batch from `collate`, or `Samples`. Channels that have names must have those
                of the fit, in the same order.

        Returns:
            The same kind, scaled, with 0 under the mask and the dtypes that `collate` gives.
        """
        if isinstance(inputs, Samples):
            return self._scale_samples(inputs)
        check_batch(inputs)
        self._check_columns(columns_of(inputs))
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

    def _check_columns(self, given: Mapping[str, list[str] | None]) -> None:
        for name, columns in given.items():
            if columns and columns != (fitted := self._state.get(name, {}).get("columns", columns)):
                raise ValueError(
                    f"inputs[{name!r}] must have the columns {fitted} in this order, "
                    f"as in the fit, got {columns}"
                )

    def _scale_samples(self, samples: Samples) -> Samples:
        self._check_columns({name: steps.columns for name, steps in samples.modalities.items()})
        scaled = samples.map(self.__call__).modalities
        # A step has another time in each sample that sees it, so times are scaled batch by batch.
        for name, steps in scaled.items():
            if steps.scale_times is not None:
                raise ValueError("inputs must be samples that no scaler has scaled yet")
            if steps.times is not None:
                scaled[name] = dataclasses.replace(steps, scale_times=self._time_scaling(name))
        return Samples(scaled, samples.count)

    def _time_scaling(self, name: str) -> Callable[[Tensor], Tensor]:
        tables = self._state[name]
        start, end = tables["time_range"].tolist()
        span = end - start if end > start else 1.0
        return functools.partial(_scale_times, start=start, span=span, clip="format" not in tables)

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
        scale_times = self._time_scaling(name)
        if "format" not in tables:
            return scaled, scale_times(times[0]).float().where(steps, 0), mask
        return scaled, narrow_times(scale_times(times[0].double()), steps), mask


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


def _sorted_finite(numbers: Tensor) -> Tensor:
    array = numbers.numpy()  # NumPy sorts ten times as fast, since it returns no indices
    return torch.from_numpy(np.sort(array[np.isfinite(array)]))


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


def _scale_times(times: Tensor, start: float, span: float, clip: bool) -> Tensor:
    """The range becomes [0, 1]. Unless clipped, times beyond it keep their order, but stay near."""
    times = (times - start) / span
    inside = times.clamp(0, 1)
    if clip or (times.is_cpu and inside.equal(times)):
        return inside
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
