"""`fusemoe-kernels compare-gates`: the test AUROC of each gate, whole and with gaps."""

import dataclasses
import statistics
from collections.abc import Sequence

import torch

from fusemoe_kernels.data.samples import Samples
from fusemoe_kernels.demo.cohort import Cohort
from fusemoe_kernels.training.fitting import Trainer
from fusemoe_kernels.training.metrics import auroc
from fusemoe_kernels.training.problem import Problem

GATES = ("laplace", "gaussian", "softmax")
SEEDS = (0, 1, 2)
REMOVED_SHARE = 0.3


def gate_table(trainer: Trainer, cohort: Cohort) -> str:
    """A Markdown table. A seed fixes the folds and the removed modalities, for every gate."""
    problem, test = Problem.from_records(cohort.train), Problem.from_records(cohort.test)
    lines = [
        f"| Gate | Validation | Test, all modalities | Test, {REMOVED_SHARE:.0%} removed |",
        "|---|---|---|---|",
    ]
    for gate in GATES:
        recipe, scores = dataclasses.replace(trainer.recipe, gate=gate), []
        for seed in SEEDS:
            fit = dataclasses.replace(trainer, recipe=recipe, seed=seed).fit(problem)
            whole = fit.predictor.prepare(test.samples)
            tests = (whole, remove_modalities(whole, REMOVED_SHARE, seed))
            tested = [auroc(fit.predictor.logits(samples), test.labels) for samples in tests]
            scores.append([fit.validation_auroc, *tested])
        lines.append(f"| `{gate}` | {' | '.join(map(_summary, zip(*scores, strict=True)))} |")
    return "\n".join(lines)


def remove_modalities(samples: Samples, share: float, seed: int) -> Samples:
    """Hide each modality of each sample with probability `share`."""
    generator, modalities = torch.Generator().manual_seed(seed), {}
    for name, steps in sorted(samples.modalities.items()):
        kept = (torch.rand(samples.count, generator=generator) >= share).numpy()
        starts, lengths = steps.starts * kept, steps.lengths * kept  # step 0 is empty
        modalities[name] = dataclasses.replace(steps, starts=starts, lengths=lengths)
    return Samples(modalities, samples.count)


def _summary(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})"
