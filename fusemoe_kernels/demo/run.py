"""`fusemoe-kernels train`: fit, score the test set once, and write the results."""

import dataclasses
import importlib.util
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.data.batching import collate
from fusemoe_kernels.demo.cohort import Cohort, Labelled
from fusemoe_kernels.demo.figures import record_routing, save_figures
from fusemoe_kernels.demo.run_folder import METRICS, WEIGHTS, arriving_together, check_writable
from fusemoe_kernels.demo.timing import step_milliseconds
from fusemoe_kernels.training.files import write_whole
from fusemoe_kernels.training.fitting import Fit, cross_fit
from fusemoe_kernels.training.metrics import auroc
from fusemoe_kernels.training.recipe import Recipe


def train(
    cohort: Cohort, recipe: Recipe, out: Path, *, seed: int, device: torch.device, cuda_graph: bool
) -> None:
    """Print the run's results, and write them to the folder `out`."""
    check_writable(out)
    records, labels = cohort.train
    threads = torch.get_num_threads()
    place = f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else device
    print(
        f"Training {recipe.folds} FuseMoE models on {place}, by cross-validation on "
        f"{len(records):,} {cohort.name} stays ({labels.mean():.1%} died)",
        flush=True,
    )
    start = time.perf_counter()
    fit = cross_fit(cohort.train, recipe, seed=seed, device=device, cuda_graph=cuda_graph)
    seconds = time.perf_counter() - start
    details = {
        "train_seconds": seconds,
        "cohort": cohort.name,
        "seed": seed,
        "device": str(device),
        "threads": threads,
        "cuda_graph": cuda_graph,
        "recipe": dataclasses.asdict(recipe),
    }
    with arriving_together(out) as draft:
        fit.predictor.save(draft / WEIGHTS)  # first, so that no later failure loses the training
        metrics = _score(fit, cohort.test) | _time_steps(fit, labels, cuda_graph) | details
        write_whole(draft / METRICS, (json.dumps(metrics, indent=2) + "\n").encode())
        _show_routing(fit, labels, draft)


def _score(fit: Fit, test: Labelled) -> dict[str, Any]:
    test_logits = fit.predictor.logits(fit.predictor.prepare(collate(test.records)))
    test_auroc = auroc(test_logits, test.labels)
    print(f"Validation AUROC  {fit.validation_auroc:.4f}  (each model on its own fold)")
    print(f"Test AUROC        {test_auroc:.4f}  (all models, on {len(test.records):,} other stays)")
    return {"test_auroc": test_auroc, "validation_auroc": fit.validation_auroc}


def _time_steps(fit: Fit, labels: Tensor, cuda_graph: bool) -> dict[str, Any]:
    fused = step_milliseconds(fit, labels, "auto", cuda_graph)
    reference = step_milliseconds(fit, labels, "reference")
    print(
        f"Step time         {fused:.1f} ms, against {reference:.1f} ms on the plain PyTorch "
        f"references ({reference / fused:.1f}x),\n"
        "                  which compute as the research code does and are not tuned"
    )
    return {"step_ms": fused, "reference_step_ms": reference}


def _show_routing(fit: Fit, labels: Tensor, folder: Path) -> None:
    recording = record_routing(fit)
    problems = [str(problem) for problem in recording.problems()]
    print(f"Routing           {'; '.join(problems) or 'no expert is idle or collapsed'}")
    if importlib.util.find_spec("matplotlib"):
        save_figures(fit, recording, labels, folder)
    else:
        print("For figures of the routing: pip install matplotlib")
