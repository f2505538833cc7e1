"""Scaling of values and times that outliers and constant channels do not break."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Batch

CLIP = 3.0  # in standard deviations
KNOTS = 129
# A time is an outlier when it lies this many 10%-to-90% ranges beyond that range.
TIME_FENCE = 10.0


class Scaler:
    """Maps each channel to a standard normal by rank, clipped at ±3, and times to [0, 1].

    Make one with `Scaler.fit(inputs)` and call it on batches from `collate`. Ranks ignore how far
    an outlier lies. A channel that was constant or never observed in the fit always gives 0.
    `Scaler(scaler.state_dict())` is the same scaler.
    """

    def __init__(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        # By modality: "knots" [C, KNOTS] are rising values, "scores" [C, KNOTS] what they become,
        # and a series has "time_range" [2].
        self._state = {name: dict(tables) for name, tables in state.items()}

    @classmethod
    def fit(cls, inputs: Mapping[str, Sequence[Tensor]]) -> "Scaler":
        """Fit to the observed cells of `collate(training_records)`."""
        _check_batch(inputs)
        state = {}
        for name, entry in inputs.items():
            values, *times, mask = (tensor.detach().cpu() for tensor in entry)
            mask = _cell_mask(values, mask)
            cells = zip(values.flatten(0, -2).T, mask.flatten(0, -2).T, strict=True)
            knots, scores = zip(*(_fit_channel(row[seen]) for row, seen in cells), strict=True)
            state[name] = {"knots": torch.stack(knots), "scores": torch.stack(scores)}
            if times:
                state[name]["time_range"] = _fit_times(times[0][mask.any(2)])
        return cls(state)

    def __call__(self, inputs: Mapping[str, Sequence[Tensor]]) -> Batch:
        """The same batch with scaled float32 values and times, and 0 under the mask."""
        _check_batch(inputs)
        return {name: self._scale(name, *entry) for name, entry in inputs.items()}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Plain tensors by modality, which `torch.load(..., weights_only=True)` reads."""
        return {name: dict(tables) for name, tables in self._state.items()}

    @property
    def channels(self) -> dict[str, int]:
        """The number of channels of each fitted modality: `FuseMoE`'s first argument."""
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
        tables = {key: table.to(values.device) for key, table in self._state[name].items()}
        knots, scores, is_series = tables["knots"], tables["scores"], "time_range" in tables
        if values.shape[-1] != len(knots) or bool(times) != is_series:
            raise ValueError(
                f"inputs[{name!r}] must have values of shape [B, {'L, ' * is_series}{len(knots)}] "
                f"as in the fit, got {list(values.shape)}"
            )
        seen = _cell_mask(values, mask)
        steps = seen.any(-1)  # most of a padded batch is padding
        scaled = torch.zeros_like(values, dtype=torch.float32)
        scaled[steps] = _interpolate(values[steps].T, knots, scores).T.where(seen[steps], 0)
        if not times:
            return scaled, mask
        start, end = tables["time_range"]
        unit_times = (times[0] - start) / torch.where(end > start, end - start, 1.0)
        return scaled, unit_times.clamp(0, 1).float().where(steps, 0), mask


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


def _cell_mask(values: Tensor, mask: Tensor) -> Tensor:
    return (mask if mask.ndim == values.ndim else mask[..., None]).bool().expand_as(values)


def _sorted_finite(numbers: Tensor) -> Tensor:
    return numbers[numbers.isfinite()].float().sort().values


def _fit_channel(observed: Tensor) -> tuple[Tensor, Tensor]:
    """Knots at even steps of the normal scale. Tied values share their middle rank."""
    ordered = _sorted_finite(observed)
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
    """The first and the last time that is no outlier."""
    ordered = _sorted_finite(observed)
    if not len(ordered):
        return torch.tensor([0.0, 1.0])
    tenth = len(ordered) // 10
    low, high = ordered[tenth], ordered[-1 - tenth]
    if high > low:
        reach = TIME_FENCE * (high - low)
        ordered = ordered[(ordered >= low - reach) & (ordered <= high + reach)]
    return ordered[[0, -1]]


def _interpolate(values: Tensor, knots: Tensor, scores: Tensor) -> Tensor:
    """Map values [C, N] piecewise linearly through (knots, scores), and level beyond them."""
    values, knots = values.double().contiguous(), knots.double()  # so that no gap overflows
    right = torch.searchsorted(knots, values).clamp_(1, KNOTS - 1)
    left = right - 1
    start, gap = knots.gather(1, left), knots.diff().gather(1, left)
    share = ((values - start) / gap.where(gap > 0, 1)).clamp_(0, 1)
    return scores.gather(1, left).lerp_(scores.gather(1, right), share.float())
