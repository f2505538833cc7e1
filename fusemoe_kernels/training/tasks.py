"""What a model's outputs mean, for each kind of label."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusemoe_kernels.data.schema import TASKS
from fusemoe_kernels.runtime.checks import check_choice


@dataclasses.dataclass(frozen=True)
class Task:
    """Links labels [N, K], a model's raw outputs [N, O] and the predictions [N, O].

    A missing label is NaN. A multiclass task has one column of class numbers, and an output for
    each class. The other tasks have an output for each column.
    """

    kind: str = "binary"
    names: tuple[str, ...] = ("label",)  # of the label columns
    classes: tuple[str, ...] = ()  # of a multiclass task
    # For each output: the mean of a number, or how common a label or a class is.
    means: tuple[float, ...] = (0.5,)
    # A regression's outputs count these from the mean, so the labels' unit does not matter.
    spreads: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        check_choice("task", self.kind, TASKS)

    @classmethod
    def fit(
        cls,
        labels: Tensor,
        kind: str = "binary",
        names: Sequence[str] = ("label",),
        classes: Sequence[str] = (),
    ) -> Task:
        """The task of these training labels."""
        task = cls(kind, tuple(names), tuple(classes))
        for name, column in zip(names, labels.T, strict=True):
            if column.isnan().all():
                raise ValueError(f"the label column {name!r} must hold a label, and is empty")
        known = [column[~column.isnan()] for column in task.targets(labels).double().T]
        if not any(len(column.unique()) > 1 for column in known):
            raise ValueError(f"the labels in {', '.join(names)} must hold two different values")
        if kind != "regression":
            # Half a sample on each side keeps the log odds of an unseen label finite.
            shares = [float(column.sum() + 0.5) / (len(column) + 1) for column in known]
            return dataclasses.replace(task, means=tuple(shares))
        return dataclasses.replace(
            task,
            means=tuple(float(column.mean()) for column in known),
            spreads=tuple(float(column.std(correction=0)) or 1.0 for column in known),
        )

    @property
    def output_names(self) -> tuple[str, ...]:
        return self.classes if self.kind == "multiclass" else self.names

    @property
    def starting_outputs(self) -> list[float]:
        """The best outputs that ignore the inputs."""
        means = torch.tensor(self.means)
        if self.kind == "regression":
            return [0.0] * len(means)
        return (means.log() if self.kind == "multiclass" else means.logit()).tolist()

    def targets(self, labels: Tensor) -> Tensor:
        """What perfect predictions [N, O] would be: the labels, with classes one-hot."""
        if self.kind != "multiclass":
            return labels
        one_hot = labels == torch.arange(len(self.classes), device=labels.device)
        return one_hot.to(labels.dtype).where(~labels.isnan(), torch.nan)

    def training_targets(self, labels: Tensor) -> Tensor:
        """The `targets` as `loss` takes them, with numbers standardised."""
        if self.kind != "regression":
            return self.targets(labels)
        means, spreads = torch.tensor([self.means, self.spreads], dtype=torch.float64)
        return ((labels - means) / spreads).float()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean over samples and label columns, to which a missing label adds 0."""
        if self.kind == "multiclass":
            return F.cross_entropy(outputs, targets.nan_to_num())
        error = F.mse_loss if self.kind == "regression" else F.binary_cross_entropy_with_logits
        if len(self.names) == 1:  # samples without any label are not trained on
            return error(outputs, targets)
        return error(outputs, targets.nan_to_num(), reduction="none").mul(~targets.isnan()).mean()

    def predictions(self, outputs: Tensor) -> Tensor:
        """Probabilities, or numbers in the labels' unit, in float64."""
        outputs = outputs.double()
        if self.kind != "regression":
            return outputs.softmax(1) if self.kind == "multiclass" else outputs.sigmoid()
        return outputs * outputs.new_tensor(self.spreads) + outputs.new_tensor(self.means)
