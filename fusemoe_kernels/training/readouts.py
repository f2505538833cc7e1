"""Narrows wide embeddings, such as those of notes or images, to a few channels.

Given all 768 numbers of a note, a network learns a few thousand labels by heart, and then trusts
the notes far more than new ones deserve. So each vector is replaced by a ridge regression's score
for each output, and by its leading principal components. A training sample gets its scores from a
regression that never saw its fold, so the network learns what they are worth on new samples.
"""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.data.samples import CELLS_AT_ONCE, Samples, Steps

WIDEST_KEPT = 64  # vectors up to this width reach the network as they are
COMPONENTS = 4
PENALTIES = [10 ** (half / 2) for half in range(-6, 7)]  # relative to the mean eigenvalue
MOST_FITTED_SAMPLES = 1 << 16  # bounds the memory of the fit


class Readouts:
    """A linear map for each modality of wide embeddings. It leaves other modalities as they are.

    Args:
        state: What `state_dict` gave. By modality, a "center" [C] and a "weight" [C, channels].
    """

    def __init__(self, state: Mapping[str, Mapping[str, Tensor]] | None = None) -> None:
        self._state = {name: dict(own) for name, own in (state or {}).items()}

    @classmethod
    def cross_fit(
        cls, samples: Samples, targets: Tensor, folds: Sequence[Tensor]
    ) -> tuple[Readouts, Samples]:
        """Fit to the training samples, and narrow each of them without the labels of its fold.

        Args:
            samples: Unscaled. Those that share steps must be in one fold.
            targets: [N, O], with NaN for a missing label.
            folds: The rows of each fold.
        """
        state, narrowed = {}, dict(samples.modalities)
        for name, steps in samples.modalities.items():
            if not _holds_wide_embeddings(steps):
                continue
            alone = samples.only(name)
            center, weights = _fit(alone, targets, folds)
            state[name] = {"center": center, "weight": weights.mean(0)}
            narrowed[name] = _narrow(alone, **state[name])
            for fold, weight in zip(folds, weights, strict=True):
                own = alone.select(fold).modalities[name].seen()
                narrowed[name].values[own] = _narrow(alone, center, weight).values[own]
        return cls(state), Samples(narrowed, samples.count)

    def __call__(self, samples: Samples) -> Samples:
        """Narrow new samples, by the mean of the folds' regressions."""
        narrowed = dict(samples.modalities)
        for name in self._state.keys() & narrowed.keys():
            if (found := samples.channels[name]) != self.widths[name]:
                raise ValueError(
                    f"inputs[{name!r}] must have vectors of width {self.widths[name]} as in the "
                    f"fit, got {found}"
                )
            narrowed[name] = _narrow(samples.only(name), **self._state[name])
        return Samples(narrowed, samples.count)

    @property
    def widths(self) -> dict[str, int]:
        """The width of the vectors of each modality that is narrowed."""
        return {name: len(own["center"]) for name, own in self._state.items()}

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Tensors by modality."""
        return {name: dict(own) for name, own in self._state.items()}


def _holds_wide_embeddings(steps: Steps) -> bool:
    """Unlike a panel of measurements, an embedding has unnamed channels that come all together."""
    rows, width = steps.mask[1:].shape  # step 0 is padding
    if width <= WIDEST_KEPT or steps.columns is not None:
        return False
    return int(steps.mask.count_nonzero()) > 0.9 * rows * width


def _narrow(alone: Samples, center: Tensor, weight: Tensor) -> Steps:
    """The steps of the only modality, each mapped to `(vector - center) @ weight`."""
    (steps,) = alone.map(functools.partial(_project, center, weight)).modalities.values()
    return steps


def _project(center: Tensor, weight: Tensor, inputs: Batch) -> Batch:
    ((name, (values, *times, mask)),) = inputs.items()
    centered = (values - center.to(values)).where(mask, 0)
    return {name: (centered @ weight.to(values), *times, mask.any(-1, keepdim=True))}


def _fit(alone: Samples, targets: Tensor, folds: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The center [C], and the weights [folds, C, O + COMPONENTS] that leave out each fold."""
    (present,) = alone.present.values()
    stride = 1 + int(present.sum()) // MOST_FITTED_SAMPLES
    rows = [fold[present[fold]][::stride] for fold in folds]
    sizes, fitted = [len(own) for own in rows], torch.cat(rows)
    x, y = _mean_vectors(alone.select(fitted)), targets[fitted].double()
    center = x.mean(0).nan_to_num()
    # A missing label becomes the mean, which pulls no weight either way.
    xs, ys = x.sub_(center).split(sizes), (y - y.nanmean(0)).nan_to_num().split(sizes)
    scatter = functools.reduce(torch.add, map(_scatter, xs))  # [C, C]
    components = torch.linalg.eigh(scatter).eigenvectors[:, -COMPONENTS:]
    ridge = _ridge_without_each_fold(xs, ys, scatter)
    return center, torch.cat([ridge, components.expand(len(folds), -1, -1)], 2).float()


def _ridge_without_each_fold(xs: Sequence[Tensor], ys: Sequence[Tensor], scatter: Tensor) -> Tensor:
    """Weights [folds, C, O], from each fold's centered vectors [n, C] and targets [n, O].

    Each output takes the penalty whose held-out scores correlate best with its targets. Their
    scale does not matter, since the scaler goes by rank.
    """
    mean_eigenvalue = float(scatter.diagonal().mean()) or 1.0
    penalties = scatter.new_tensor(PENALTIES)[:, None, None] * mean_eigenvalue
    products = torch.stack([x.double().T @ y for x, y in zip(xs, ys, strict=True)])
    paths, covariances, variances = [], [], []
    for x, product in zip(xs, products, strict=True):
        own = _scatter(x)
        eigenvalues, basis = torch.linalg.eigh(scatter - own)
        rotated = basis.T @ (products.sum(0) - product)
        path = basis @ (rotated / (eigenvalues[:, None] + penalties))  # [penalties, C, O]
        paths.append(path)
        covariances.append((path * product).sum(1))
        variances.append((path * (own @ path)).sum(1))
    correlations = torch.stack(covariances).sum(0) / torch.stack(variances).sum(0).sqrt()
    best = correlations.nan_to_num().argmax(0)  # [O]
    return torch.stack(paths).take_along_dim(best.view(1, 1, 1, -1), 1).squeeze(1)


def _scatter(x: Tensor) -> Tensor:
    x = x.double()
    return x.T @ x


def _mean_vectors(alone: Samples) -> Tensor:
    """Each sample's mean vector [N, C] of the only modality."""
    (width,) = alone.channels.values()
    means = torch.empty(alone.count, width)
    for rows in alone.split(torch.arange(alone.count), max_steps=max(1, CELLS_AT_ONCE // width)):
        ((values, *times, mask),) = alone.batch(rows).values()
        means[rows] = values.sum(1) / mask.sum(1).clamp_min(1) if times else values
    return means
