"""Training by cross-validation: each fold gives a validation score and a member of the ensemble."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.data.scaler import Scaler
from fusemoe_kernels.runtime.checks import check_int, to_python
from fusemoe_kernels.training.calibration import recenter
from fusemoe_kernels.training.folds import Epochs, other_folds, subject_folds
from fusemoe_kernels.training.metrics import auroc
from fusemoe_kernels.training.predictor import Predictor, host_state, mean_outputs
from fusemoe_kernels.training.pretraining import pretrain, pretraining_steps
from fusemoe_kernels.training.problem import Labelled, Problem
from fusemoe_kernels.training.ranks import Group, gather, is_first, own_share
from fusemoe_kernels.training.readouts import Readouts
from fusemoe_kernels.training.recipe import Recipe
from fusemoe_kernels.training.step import GraphedStep, TrainingStep
from fusemoe_kernels.training.tasks import Task


class Fit(NamedTuple):
    """The result of training.

    Attributes:
        predictor: The ensemble, with one member for each fold.
        samples: The training samples, as the members take them.
        labels: Their labels [N, K].
        subjects: Their subjects' numbers [N].
        folds: For each member, the rows that it did not train on.
        held_out: Each sample's raw outputs [N, O] from the member that did not train on it. They
            are NaN for a sample without a label, which is in no fold.
    """

    predictor: Predictor
    samples: Samples
    labels: Tensor
    subjects: Tensor
    folds: list[Tensor]
    held_out: Tensor

    @property
    def validation_auroc(self) -> float:
        """The AUROC of `held_out`, for a binary task."""
        rows = torch.cat(self.folds)
        return auroc(self.held_out[rows], self.labels[rows])


@dataclasses.dataclass(frozen=True)
class Trainer:
    """How and where to train. `Estimator` describes the fields."""

    recipe: Recipe = dataclasses.field(default_factory=Recipe)
    seed: int = 0
    device: torch.device | str = "cpu"
    cuda_graph: bool = False
    progress: bool = True
    group: Group = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", to_python(self.seed))
        if not isinstance(self.recipe, Recipe):
            raise TypeError(f"recipe must be a Recipe, got {type(self.recipe).__name__}")
        check_int("seed", self.seed, 0)
        if self.cuda_graph and torch.device(self.device).type != "cuda":
            raise ValueError(f"a CUDA graph needs a CUDA device, got {self.device}")

    def fit(self, problem: Problem) -> Fit:
        """Fit the scaler, and train one model for each fold on all the other folds."""
        samples, labels, subjects, task, schema, _ = problem
        order = torch.Generator().manual_seed(self.seed)
        folds = subject_folds(labels, subjects, self.recipe.folds, order)
        if not samples.channels:
            raise ValueError("the samples must hold an observation, and all of them are empty")
        readouts, samples = Readouts.cross_fit(samples, task.training_targets(labels), folds)
        predictor = Predictor(Scaler.fit(samples), self.recipe, self.device, task, schema)
        predictor.readouts = readouts
        fit = Fit(predictor, predictor.scale(samples), labels, subjects, folds, torch.empty(0))
        predictor.members, held_out = self.train_members(predictor.new_member, fit)
        return fit._replace(held_out=held_out)

    def train_members(
        self, new_member: Callable[[], nn.Module], fit: Fit, title: str = ""
    ) -> tuple[list[nn.Module], Tensor]:
        """A model for each of the fit's folds, and their outputs [N, O] on those folds.

        Each fold has a seed of its own, so it does not matter which rank trains it. All start from
        one pretrained model, which every rank makes for itself.
        """
        from tqdm import tqdm

        task, count = fit.predictor.task, len(fit.folds)
        targets = task.training_targets(fit.labels)
        generator = torch.Generator().manual_seed(self.seed)
        seeds = torch.randint(2**62, (count,), generator=generator).tolist()
        self._check_ranks_agree(fit)
        epochs = [self.epochs(fit, targets, number, seeds[number]) for number in range(count)]
        own, trained = own_share(count, self.group), {}
        steps = [self.recipe.epochs * len(epoch) for epoch in epochs]
        before = pretraining_steps(fit.samples, self.recipe, sum(steps)) if own else 0
        total = before + sum(steps[number] for number in own)
        hidden = not (self.progress and is_first(self.group))
        with tqdm(total=total, unit="step", mininterval=0.5, disable=hidden) as bar:
            if before:
                bar.set_description(f"{title}pretraining", refresh=False)
                with self._seeded(self.seed):
                    pretrained = pretrain(
                        new_member(), fit.samples, self.recipe, before, self.cuda_graph, bar.update
                    )
            for number in own:
                bar.set_description(f"{title}fold {number + 1}/{count}", refresh=False)
                with self._seeded(seeds[number] + 1):
                    start = copy.deepcopy(pretrained) if before else new_member()
                    member = self._train_member(start, task, epochs[number], number, bar)
                outputs = mean_outputs([member], fit.samples, fit.folds[number])
                trained[number] = host_state(member), outputs

        members, held_out = [], torch.full_like(targets, torch.nan)
        trained = {n: both for part in gather(trained, self.group) for n, both in part.items()}
        with self._seeded(self.seed):
            untrained = new_member().eval()
        for number, fold in enumerate(fit.folds):
            weights, held_out[fold] = trained[number]
            members.append(copy.deepcopy(untrained))
            members[-1].load_state_dict(weights)
        return members, held_out

    def epochs(self, fit: Fit, targets: Tensor, number: int, seed: int) -> Epochs:
        """The batches of the member that leaves out fold `number`."""
        rows, order = other_folds(fit.folds, number), torch.Generator().manual_seed(seed)
        return Epochs(fit.samples, targets, rows, self.recipe.batch_size, order, self.cuda_graph)

    def new_step(self, model: nn.Module, task: Task) -> TrainingStep:
        return (GraphedStep if self.cuda_graph else TrainingStep)(model, self.recipe, task.loss)

    def _train_member(
        self, model: nn.Module, task: Task, epochs: Epochs, number: int, bar: Any
    ) -> nn.Module:
        step = self.new_step(model, task)
        for epoch in range(1, self.recipe.epochs + 1):
            losses = []
            for parts in epochs:
                losses.append(step.in_parts(parts))
                bar.update()
            loss = torch.stack(losses).mean()
            if not loss.isfinite():
                raise FloatingPointError(
                    f"the loss is {loss} in epoch {epoch} of fold {number + 1}"
                )
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        member, rows = step.averaged_model(), epochs.rows
        outputs = mean_outputs([member], epochs.samples, rows)
        recenter(member, outputs, epochs.targets.cpu()[rows], task.loss)
        return member

    def _check_ranks_agree(self, fit: Fit) -> None:
        if self.group is None:
            return
        folds, labels = [fold.tolist() for fold in fit.folds], fit.labels.numpy().tobytes()
        own = (self.recipe, self.seed, fit.samples.channels, folds, labels)
        if any(other != own for other in gather(own, self.group)):
            raise ValueError("every rank must have the same data, recipe and seed")

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed the weights and the dropout, and leave the caller's generators as they were."""
        device = torch.device(self.device)
        cards = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(cards), torch.enable_grad(), contextlib.ExitStack() as stack:
            torch.default_generator.manual_seed(seed)
            if cards:
                stack.enter_context(torch.cuda.device(device))  # a graph is captured on this one
                torch.cuda.manual_seed(seed)
            yield


def cross_fit(
    data: Labelled,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    *,
    seed: int = 0,
    device: torch.device | str = "cpu",
    cuda_graph: bool = False,
    progress: bool = True,
    group: Group = None,
) -> Fit:
    """Train on records with a binary outcome, as `Estimator.fit` does on tables.

    Args:
        data: The records and their labels. Each record is a subject of its own.
        recipe: As in `Estimator`.
        seed: As in `Estimator`.
        device: Where to train.
        cuda_graph: As in `Estimator`.
        progress: Show a progress bar.
        group: As in `Estimator`.
    """
    trainer = Trainer(recipe, seed, device, cuda_graph, progress, group)
    return trainer.fit(Problem.from_records(data))
