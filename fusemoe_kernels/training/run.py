"""What `fusemoe-kernels train` and `predict` do, once their data is read."""

import dataclasses
import importlib.util
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusemoe_kernels.data.dataset import Dataset
from fusemoe_kernels.data.schema import Schema
from fusemoe_kernels.training import comparison, metrics
from fusemoe_kernels.training.figures import record_routing, save_figures
from fusemoe_kernels.training.files import keep_earlier, write_whole
from fusemoe_kernels.training.fitting import Fit, Trainer
from fusemoe_kernels.training.predictions import file_content, prediction_table, tabulate
from fusemoe_kernels.training.predictor import WEIGHTS, Predictor
from fusemoe_kernels.training.problem import Problem
from fusemoe_kernels.training.ranks import is_first
from fusemoe_kernels.training.run_folder import (
    METRICS,
    VALIDATION,
    arriving_together,
    check_writable,
)
from fusemoe_kernels.training.text import printable, show


def train(
    trainer: Trainer,
    problem: Problem,
    out: Path,
    *,
    test: Problem | None = None,
    compare: bool = False,
    extra_metrics: Callable[[Fit], dict[str, Any]] = lambda fit: {},
) -> None:
    """Fit, score `test` once, print the results, and write them to the folder `out`."""
    if not is_first(trainer.group):  # the other ranks only train their folds
        fit = trainer.fit(problem)
        if compare:
            comparison.compare(trainer, problem, fit)
        return
    check_writable(out)
    show(
        [f"Training {trainer.recipe.folds} FuseMoE models by cross-validation on {_place(trainer)}"]
    )
    start = time.perf_counter()
    fit = trainer.fit(problem)
    results = _settings(trainer, problem) | {"train_seconds": time.perf_counter() - start}
    with arriving_together(out) as draft:
        fit.predictor.save(draft / WEIGHTS)  # first, so that no later failure loses the training
        results |= _validate(fit, problem, draft / VALIDATION)
        if test is not None:
            predictions = fit.predictor.predictions(fit.predictor.prepare(test.samples))
            results |= _score("test", "all models", predictions, test)
        results |= extra_metrics(fit)
        if compare:
            results["comparison"] = rows = comparison.compare(trainer, problem, fit, test)
            title = metrics.TITLES[metrics.main_score_name(problem.task)]
            print(f"\n{comparison.comparison_table(rows, title)}\n")
        write_whole(draft / METRICS, (json.dumps(results, indent=2) + "\n").encode())
        _show_routing(fit, draft)


def predict(predictor: Predictor, data: Dataset, out: Path, *, explain: bool = False) -> None:
    """Write the predictions to the file `out`, and show their scores if the outcomes are known."""
    table, predictions = tabulate(predictor, data, explain)
    content = file_content(table, out)
    out.parent.mkdir(parents=True, exist_ok=True)
    if earlier := keep_earlier(out, content):
        show([f"Kept the earlier {out.name} as {earlier}"])
    write_whole(out, content)
    show([f"Wrote {len(table):,} predictions to {out}"])
    if data.labels is not None:
        report = metrics.evaluate(predictor.task, predictions, data.labels, data.subjects)
        show([f"Scores on {report['samples']:,} samples, with 95% intervals"])
        show(metrics.describe(report))


def _place(trainer: Trainer) -> str:
    threads, device = torch.get_num_threads(), torch.device(trainer.device)
    place = f"{threads} CPU thread{'s' * (threads > 1)}" if device.type == "cpu" else str(device)
    return place if trainer.group is None else f"{place}, as one of {trainer.group.size()} ranks"


def _settings(trainer: Trainer, problem: Problem) -> dict[str, Any]:
    schema = problem.schema
    return {
        "task": problem.task.kind,
        "seed": trainer.seed,
        "device": str(trainer.device),
        "threads": torch.get_num_threads(),
        "cuda_graph": trainer.cuda_graph,
        "recipe": dataclasses.asdict(trainer.recipe),
    } | ({} if schema is None else {"modalities": _codes(schema)})


def _codes(schema: Schema) -> dict[str, list[str]]:
    return {name: [code.name for code in own.codes] for name, own in schema.modalities.items()}


def _validate(fit: Fit, problem: Problem, path: Path) -> dict[str, Any]:
    predictions = problem.task.predictions(fit.held_out)
    if problem.ids is not None:
        rows = torch.cat(fit.folds).sort().values
        ids = problem.ids[rows.numpy()]
        table = prediction_table(problem.task, ids, predictions[rows], problem.labels[rows])
        write_whole(path, file_content(table, path))
    return _score("validation", "each model on its own fold", predictions, problem)


def _score(name: str, how: str, predictions: Tensor, problem: Problem) -> dict[str, Any]:
    report = metrics.evaluate(problem.task, predictions, problem.labels, problem.subjects)
    print(f"{name.title()}: {how}, {report['samples']:,} samples, with 95% intervals")
    print(*metrics.describe(report), sep="\n", flush=True)
    main = metrics.main_score_name(problem.task)
    return {f"{name}_{main}": report[main]["value"], name: report}


def _show_routing(fit: Fit, folder: Path) -> None:
    recording = record_routing(fit)
    problems = "; ".join(map(str, recording.problems()))
    print(f"Routing: {printable(problems) or 'no expert is idle or collapsed'}")
    if importlib.util.find_spec("matplotlib"):
        save_figures(fit, recording, folder)
    else:
        print("For figures of the routing: pip install matplotlib")
