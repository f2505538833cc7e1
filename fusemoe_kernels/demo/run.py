"""`fusemoe-kernels train`: fit, score the test set once, and write the results."""

import dataclasses
import importlib.util
import itertools
import json
import tempfile
import time
from pathlib import Path

import torch

from fusemoe_kernels.data.batching import collate
from fusemoe_kernels.demo.cohort import Cohort
from fusemoe_kernels.demo.figures import FIGURES, record_routing, save_figures
from fusemoe_kernels.demo.fitting import cross_fit
from fusemoe_kernels.demo.metrics import auroc
from fusemoe_kernels.demo.recipe import Recipe
from fusemoe_kernels.demo.timing import step_milliseconds

METRICS, WEIGHTS = "metrics.json", "weights.pt"


def train(
    cohort: Cohort, recipe: Recipe, out: Path, *, seed: int, device: torch.device, cuda_graph: bool
) -> None:
    """Print the run's results, and write them to the folder `out`."""
    _check_writable(out)
    (records, labels), test = cohort.train, cohort.test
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
    test_logits = fit.predictor.logits(fit.predictor.prepare(collate(test.records)))
    test_auroc = auroc(test_logits, test.labels)
    print(f"Validation AUROC  {fit.validation_auroc:.4f}  (each model on its own fold)")
    print(f"Test AUROC        {test_auroc:.4f}  (all models, on {len(test.records):,} other stays)")

    _set_aside_earlier_run(out)
    fit.predictor.save(out / WEIGHTS)
    fused = step_milliseconds(fit, labels, "auto", cuda_graph)
    reference = step_milliseconds(fit, labels, "reference")
    print(
        f"Step time         {fused:.1f} ms, against {reference:.1f} ms on the plain PyTorch "
        f"references ({reference / fused:.1f}x),\n"
        "                  which compute as the research code does and are not tuned"
    )
    metrics = {
        "test_auroc": test_auroc,
        "validation_auroc": fit.validation_auroc,
        "step_ms": fused,
        "reference_step_ms": reference,
        "train_seconds": seconds,
        "cohort": cohort.name,
        "seed": seed,
        "device": str(device),
        "threads": threads,
        "cuda_graph": cuda_graph,
        "recipe": dataclasses.asdict(recipe),
    }
    (out / METRICS).write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")

    recording = record_routing(fit)
    problems = [str(problem) for problem in recording.problems()]
    print(f"Routing           {'; '.join(problems) or 'no expert is idle or collapsed'}")
    if importlib.util.find_spec("matplotlib"):
        save_figures(fit, recording, labels, out)
    else:
        print("For figures of the routing: pip install matplotlib")
    print(f"Wrote {', '.join(path.name for path in _run_files(out))} to {out}")


def _check_writable(out: Path) -> None:
    """Fail before the training, not after it."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise OSError(f"--out must be a folder to write to, got {out}: {error.strerror}") from None


def _run_files(out: Path) -> list[Path]:
    return [out / name for name in (METRICS, WEIGHTS, *FIGURES) if (out / name).exists()]


def _set_aside_earlier_run(out: Path) -> None:
    if earlier := _run_files(out):
        folders = (out / f"earlier-{number}" for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir()
        for path in earlier:
            path.rename(folder / path.name)
        print(f"Moved the earlier run's files to {folder}")
