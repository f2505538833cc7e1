"""`fusemoe-kernels compare-gates`: the test AUROC of each gate, whole and with gaps."""

import dataclasses
import statistics
from collections.abc import Sequence

import torch

from fusemoe_kernels.data.batching import collate
from fusemoe_kernels.demo.cohort import Cohort
from fusemoe_kernels.training.fitting import cross_fit
from fusemoe_kernels.training.metrics import auroc
from fusemoe_kernels.training.recipe import Recipe
from fusemoe_kernels.training.samples import remove_modalities

GATES = ("laplace", "gaussian", "softmax")
SEEDS = (0, 1, 2)
REMOVED_SHARE = 0.3


def gate_table(cohort: Cohort, recipe: Recipe, *, device: torch.device, cuda_graph: bool) -> str:
    """A Markdown table. A seed fixes the folds and the removed modalities, for every gate."""
    test_inputs, labels = collate(cohort.test.records), cohort.test.labels
    lines = [
        f"| Gate | Validation | Test, all modalities | Test, {REMOVED_SHARE:.0%} removed |",
        "|---|---|---|---|",
    ]
    for gate in GATES:
        own_recipe, scores = dataclasses.replace(recipe, gate=gate), []
        for seed in SEEDS:
            fit = cross_fit(
                cohort.train, own_recipe, seed=seed, device=device, cuda_graph=cuda_graph
            )
            whole = fit.predictor.prepare(test_inputs)
            tests = (whole, remove_modalities(whole, REMOVED_SHARE, seed))
            tested = [auroc(fit.predictor.logits(inputs), labels) for inputs in tests]
            scores.append([fit.validation_auroc, *tested])
        lines.append(f"| `{gate}` | {' | '.join(map(_summary, zip(*scores, strict=True)))} |")
    return "\n".join(lines)


def _summary(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})"
