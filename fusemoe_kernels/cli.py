"""The `fusemoe-kernels` command."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fusemoe_kernels.cli_arguments import PROGRAM, TABLES, flag, parser
from fusemoe_kernels.data.dataset import read_tables
from fusemoe_kernels.demo.cohort import Cohort, physionet_cohort, simulated_cohort
from fusemoe_kernels.demo.gate_table import gate_table
from fusemoe_kernels.demo.run import train_on_cohort
from fusemoe_kernels.training import run
from fusemoe_kernels.training.estimator import Estimator
from fusemoe_kernels.training.fitting import Trainer
from fusemoe_kernels.training.predictor import WEIGHTS
from fusemoe_kernels.training.problem import Problem
from fusemoe_kernels.training.ranks import Group, default_device, is_first, torchrun_group
from fusemoe_kernels.training.recipe import Recipe
from fusemoe_kernels.training.text import printable, show

# The arguments that are keywords of `read_tables`.
READING = ("columns", "time_format", "modalities", "categorical", "task", "max_codes")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = parser().parse_args(argv)
    if arguments.command == "check":
        from fusemoe_kernels.check import run as run_check

        return run_check(arguments.device, arguments.all)
    threads_before = torch.get_num_threads()
    try:
        torch.set_num_threads(arguments.threads)
        commands = {"train": _train, "predict": _predict, "compare-gates": _compare_gates}
        commands[arguments.command](arguments)
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"{PROGRAM}: error: {printable(_with_flags(str(error)))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    finally:
        torch.set_num_threads(threads_before)
    return 0


def _train(arguments: argparse.Namespace) -> None:
    tests = [f"test_{name}" for name in TABLES]
    about_tables = _given(arguments, [*TABLES, *tests, *READING])
    if about_tables and arguments.physionet:
        raise ValueError(f"--physionet cannot go with {flag(next(iter(about_tables)))}")
    if about_tables:
        _check_tables(arguments)
    if _given(arguments, tests):
        _check_tables(arguments, "test_")
    with torchrun_group() as group:
        trainer = _trainer(arguments, group, arguments.seed, gate=arguments.gate)
        if about_tables:
            problem, test = _read_problems(arguments, group)
            out = arguments.out or Path("runs", "tables")
            run.train(trainer, problem, out, test=test, compare=arguments.compare)
        else:
            cohort = _cohort(arguments, group)
            out = arguments.out or Path("runs", cohort.name)
            train_on_cohort(trainer, cohort, out, arguments.compare)


def _predict(arguments: argparse.Namespace) -> None:
    if not _given(arguments, ["events", "static"]):
        raise ValueError("predict needs --events or --static")
    _check_predictions_path(arguments)
    predictor = Estimator.load(arguments.weights, device=_use_device(arguments)).predictor
    options = _given(arguments, ["static", *READING])
    data = read_tables(arguments.events, arguments.labels, schema=predictor.schema, **options)
    show(data.report)
    run.predict(predictor, data, arguments.out, explain=arguments.explain)


def _compare_gates(arguments: argparse.Namespace) -> None:
    with torchrun_group() as group:
        table = gate_table(_trainer(arguments, group), _cohort(arguments, group))
        if is_first(group):
            print(table)


def _check_predictions_path(arguments: argparse.Namespace) -> None:
    """It may replace no input, nor lie in a folder of shards, where it would be read as one."""
    out, weights = arguments.out, arguments.weights
    if out.is_dir():
        raise ValueError(f"--out must be a file, got the folder {out}")
    inputs = {flag(name): path for name, path in _given(arguments, TABLES).items()}
    inputs["RUN"] = weights / WEIGHTS if weights.is_dir() else weights
    for name, path in inputs.items():
        if out.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"--out must lie apart from {name}, got {out}")


def _check_tables(arguments: argparse.Namespace, prefix: str = "") -> None:
    events, labels, static = (prefix + name for name in TABLES)
    if not (_given(arguments, [labels]) and _given(arguments, [events, static])):
        raise ValueError(f"tables need {flag(labels)}, and {flag(events)} or {flag(static)}")


def _read_problems(arguments: argparse.Namespace, group: Group) -> tuple[Problem, Problem | None]:
    """The tables to train on, and those to score."""
    options = _given(arguments, READING)
    say = show if is_first(group) else lambda lines: None
    data = read_tables(arguments.events, arguments.labels, static=arguments.static, **options)
    say(data.report)
    problem = Problem.from_tables(data)
    if arguments.test_labels is None or not is_first(group):
        return problem, None
    test = read_tables(
        arguments.test_events,
        arguments.test_labels,
        static=arguments.test_static,
        schema=data.schema,
    )
    say(f"Test set: {line}" for line in test.report)
    subjects = [set(own.ids["subject_id"].cast(str)) for own in (data, test)]
    if shared := set.intersection(*subjects):
        say([f"Test set: {len(shared):,} subjects are also trained on, which flatters its scores."])
    return problem, Problem.from_tables(test, problem.task)


def _cohort(arguments: argparse.Namespace, group: Group) -> Cohort:
    folder = arguments.physionet
    cohort = simulated_cohort() if folder is None else physionet_cohort(folder)
    records, labels = cohort.train
    if is_first(group):
        show([f"{len(records):,} {cohort.name} stays to train on ({labels.mean():.1%} died)"])
    return cohort


def _trainer(arguments: argparse.Namespace, group: Group, seed: int = 0, **recipe: Any) -> Trainer:
    device = _use_device(arguments)
    if arguments.cuda_graph and device.type != "cuda":
        raise ValueError(f"--cuda-graph needs a CUDA device, got {device}")
    chosen = Recipe(epochs=arguments.epochs, folds=arguments.folds, **recipe)
    return Trainer(chosen, seed, device, arguments.cuda_graph, group=group)


def _use_device(arguments: argparse.Namespace) -> torch.device:
    device = default_device(arguments.device)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # a graph is captured on the current device
    return device


def _given(arguments: argparse.Namespace, names: Sequence[str]) -> dict[str, Any]:
    found = {name: getattr(arguments, name, None) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def _with_flags(message: str) -> str:
    """The reader's advice, in the spelling of the command line."""
    message = re.sub(r"columns=\{'(\w+)': NAME\}", r"--columns \1=NAME", message)
    return re.sub(r"\b(time_format|max_codes)\b", lambda found: flag(found[0]), message)
