"""The simpler models that `train --compare` sets beside FuseMoE."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.data.batching import Batch
from fusemoe_kernels.training.tasks import Task

TREES, LEAVES = 400, 8


class EarlyFusion(nn.Module):
    """Joins these modalities into the one series "all", which is the only input of `model`.

    Each keeps its own channels and steps. Static values are one step at the last time.
    """

    def __init__(self, model: nn.Module, channels: dict[str, int]) -> None:
        super().__init__()
        self.model, self.channels = model, channels

    def forward(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        series, before, total = [], 0, sum(self.channels.values())
        for name, count in self.channels.items():
            values, *times, mask = inputs[name]
            if not times:
                values, times, mask = (
                    values[:, None],
                    [torch.ones_like(values[:, :1])],
                    mask[:, None],
                )
            others = (before, total - before - count)
            series.append((F.pad(values, others), times[0], F.pad(mask, others)))
            before += count
        joined = tuple(torch.cat(parts, 1) for parts in zip(*series, strict=True))
        return self.model({"all": joined})


class LateFusion(nn.Module):
    """A weighted sum of the raw outputs [B, O, M] of M models, fitted by the task's loss."""

    def __init__(self, outputs: Tensor, targets: Tensor, task: Task) -> None:
        super().__init__()
        self.starts = torch.tensor(task.starting_outputs)
        self.weight = nn.Parameter(torch.zeros(outputs.shape[2]))
        self.bias = nn.Parameter(self.starts.clone())
        optimizer = torch.optim.LBFGS(
            self.parameters(), max_iter=100, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            # A normal prior keeps the weights finite where the outputs separate the classes.
            prior = self.weight.square().sum() / (2 * targets.numel())
            total = task.loss(self(outputs), targets) + prior
            total.backward()
            return total.detach()

        optimizer.step(loss)

    def forward(self, outputs: Tensor) -> Tensor:
        return (outputs - self.starts[:, None]) @ self.weight + self.bias


def summaries(inputs: Batch, vectors: Sequence[str] = ()) -> Tensor:
    """Features [B, F] with NaN for gaps: each channel's count, mean, spread, extremes and ends.

    Static values stay as they are, and of `vectors` only the mean is taken.
    """
    features = []
    for name, (values, *times, mask) in inputs.items():
        if not times:
            features.append(values.where(mask, torch.nan))
            continue
        # One more empty step, since a batch may have none.
        values, mask = F.pad(values, (0, 0, 0, 1)), F.pad(mask, (0, 0, 0, 1))
        counts, when = mask.sum(1), F.pad(times[0], (0, 1))[..., None]
        mean = values.sum(1) / counts
        features.append(mean)
        if name not in vectors:
            spread = ((values - mean[:, None]).where(mask, 0).square().sum(1) / counts).sqrt()
            # The values at the steps of the lowest, the highest, the first and the last.
            steps = [key.where(mask, torch.inf).argmin(1) for key in (values, -values, when, -when)]
            picked = values.where(mask, torch.nan).gather(1, torch.stack(steps, 1))
            features += [counts, spread, picked.flatten(1), picked[:, 3] - picked[:, 2]]
    return torch.cat(features, 1)


class Boosting:
    """scikit-learn's gradient boosting on `summaries`, with one model for each output."""

    def __init__(self, features: Tensor, targets: Tensor, task: Task, seed: int) -> None:
        from sklearn import ensemble

        self.task, self.models = task, []
        for column in targets.T:
            known = ~column.isnan()
            used = ~features[known].isnan().all(0)  # scikit-learn cannot bin an empty column
            model: Any = None
            if len(column[known].unique()) > 1 and used.any():
                regression = task.kind == "regression"
                kind = "HistGradientBoosting" + ("Regressor" if regression else "Classifier")
                model = getattr(ensemble, kind)(
                    learning_rate=0.03,
                    max_iter=TREES,
                    max_leaf_nodes=LEAVES,
                    max_features=0.2,
                    l2_regularization=5.0,
                    early_stopping=False,
                    random_state=seed % 2**32,
                ).fit(features[known][:, used].numpy(), column[known].numpy())
            self.models.append((model, used))

    @property
    def size(self) -> int:
        """The most thresholds and leaves that the trees can have."""
        return sum(TREES * (2 * LEAVES - 1) for model, _ in self.models if model is not None)

    def __call__(self, features: Tensor) -> Tensor:
        """Raw outputs [B, O], as a network of the task gives them."""
        outputs = torch.tensor(self.task.starting_outputs).repeat(len(features), 1)
        for number, (model, used) in enumerate(self.models):
            if model is not None:
                score = model.predict if self.task.kind == "regression" else model.decision_function
                own = torch.from_numpy(score(features[:, used].numpy()).astype(np.float32))
                # Each class is fitted against the rest, and the softmax then shares them out.
                outputs[:, number] = F.logsigmoid(own) if self.task.kind == "multiclass" else own
        return outputs
