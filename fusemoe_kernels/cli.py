"""The `fusemoe-kernels` command."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fusemoe_kernels.data.dataset import read_tables
from fusemoe_kernels.data.schema import TASKS
from fusemoe_kernels.demo.cohort import Cohort, physionet_cohort, simulated_cohort
from fusemoe_kernels.demo.gate_table import gate_table
from fusemoe_kernels.demo.run import train_on_cohort
from fusemoe_kernels.ops.gate.gating import GATES
from fusemoe_kernels.training import run
from fusemoe_kernels.training.estimator import Estimator
from fusemoe_kernels.training.fitting import Trainer
from fusemoe_kernels.training.predictor import WEIGHTS
from fusemoe_kernels.training.problem import Problem
from fusemoe_kernels.training.ranks import Group, default_device, is_first, torchrun_group
from fusemoe_kernels.training.recipe import Recipe
from fusemoe_kernels.training.text import printable, show

PROGRAM = "fusemoe-kernels"
# The arguments that are keywords of `read_tables`.
READING = ("columns", "time_format", "modalities", "categorical", "task", "max_codes")
TABLES = ("events", "labels", "static")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if arguments.command == "check":
        from fusemoe_kernels.check import run as run_check

        return run_check(arguments.device, arguments.all)
    threads_before = torch.get_num_threads()
    try:
        torch.set_num_threads(arguments.threads)
        arguments.run(arguments)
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
        raise ValueError(f"--physionet cannot go with {_flag(next(iter(about_tables)))}")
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
    inputs = {_flag(name): path for name, path in _given(arguments, TABLES).items()}
    inputs["RUN"] = weights / WEIGHTS if weights.is_dir() else weights
    for name, path in inputs.items():
        if out.resolve().is_relative_to(path.resolve()):
            raise ValueError(f"--out must lie apart from {name}, got {out}")


def _check_tables(arguments: argparse.Namespace, prefix: str = "") -> None:
    events, labels, static = (prefix + name for name in TABLES)
    if not (_given(arguments, [labels]) and _given(arguments, [events, static])):
        raise ValueError(f"tables need {_flag(labels)}, and {_flag(events)} or {_flag(static)}")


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


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_flags(message: str) -> str:
    """The reader's advice, in the spelling of the command line."""
    message = re.sub(r"columns=\{'(\w+)': NAME\}", r"--columns \1=NAME", message)
    return re.sub(r"\b(time_format|max_codes)\b", lambda found: _flag(found[0]), message)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, description="Fused kernels for FuseMoE.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, run: Any = None) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.add_argument(
            "--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)"
        )
        if run is not None:
            own.set_defaults(run=run)
            # The model's operations are so short that a second thread gains little, and waiting for
            # one that shares its core with another program costs several times the whole step.
            own.add_argument(
                "--threads",
                type=_whole_number(1, 1024),
                default=1,
                metavar="N",
                help="CPU threads; more help only on idle cores (default: %(default)s)",
            )
        return own

    checking = command(
        "check", "show which backend serves each operation, and compare it with the reference"
    )
    checking.add_argument(
        "--all",
        action="store_true",
        help="every case in every dtype; on a GPU that takes about twice the compiles",
    )
    summary = "train FuseMoE on your tables, on PhysioNet 2012 or on a simulated cohort"
    _add_train_arguments(command("train", summary, _train))
    summary = "write a trained run's predictions for other tables"
    _add_predict_arguments(command("predict", summary, _predict))
    summary = "train with three gates and three seeds, and print a table"
    _add_fitting_arguments(command("compare-gates", summary, _compare_gates))
    return parser


def _add_table_arguments(parser: argparse.ArgumentParser, labels_help: str) -> Any:
    tables = parser.add_argument_group(
        "tables", "Each is a CSV or Parquet file, or a folder of them, by default as in MEDS."
    )
    helps = (
        "subject_id, time, code and numeric_value; or a column for each variable",
        labels_help,
        "a row for each subject, of what has no time",
    )
    for name, text in zip(TABLES, helps, strict=True):
        tables.add_argument(_flag(name), type=_path, metavar="PATH", help=text)
    tables.add_argument(
        "--columns",
        nargs="+",
        action=_Columns,
        metavar="ROLE=NAME",
        help="other names for subject, time, code, value, text, vector, prediction_time and label; "
        "repeat label=NAME for several labels; ROLE= says that there is no such column",
    )
    tables.add_argument(
        "--time-format", metavar="PATTERN", help="for dates that do not begin with the year"
    )
    return tables


def _add_fitting_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--physionet",
        type=_path,
        metavar="DIR",
        help="the folder with PhysioNet 2012's set-a and set-b, as archives or unpacked, and "
        "their Outcomes files",
    )
    parser.add_argument(
        "--epochs",
        type=_whole_number(1, 100_000),
        default=Recipe.epochs,
        metavar="N",
        help="for each model (default: %(default)s)",
    )
    parser.add_argument(
        "--folds",
        type=_whole_number(2, 1000),
        default=Recipe.folds,
        metavar="N",
        help="and so the number of models (default: %(default)s)",
    )
    parser.add_argument(
        "--cuda-graph", action="store_true", help="replay each step from a CUDA graph"
    )


def _add_train_arguments(parser: argparse.ArgumentParser) -> None:
    tables = _add_table_arguments(
        parser, "subject_id, an optional prediction_time, and the outcome"
    )
    tables.add_argument(
        "--modalities",
        type=_path,
        metavar="FILE",
        help='JSON such as {"labs": ["LAB//*"]} (default: groups are chosen and printed)',
    )
    tables.add_argument(
        "--categorical", nargs="+", metavar="CODE", help="codes whose numbers are categories"
    )
    tables.add_argument("--task", choices=TASKS, help="(default: as the labels suggest)")
    tables.add_argument(
        "--max-codes", type=_whole_number(1, 10**6), metavar="N", help="keep the N commonest codes"
    )
    for name in TABLES:
        tables.add_argument(
            f"--test-{name}", type=_path, metavar="PATH", help=f"as --{name}, but only scored"
        )
    _add_fitting_arguments(parser)
    parser.add_argument(
        "--out",
        type=_path,
        metavar="DIR",
        help="for the metrics, weights and figures; an earlier run's move to DIR/earlier-N "
        "(default: runs/tables, runs/physionet or runs/simulated)",
    )
    parser.add_argument(
        "--seed",
        type=_whole_number(0, 2**63 - 1),
        default=0,
        metavar="N",
        help="of the folds, weights, batches and dropout (default: %(default)s)",
    )
    parser.add_argument("--gate", choices=GATES, default=Recipe.gate, help="(default: %(default)s)")
    parser.add_argument(
        "--compare",
        action="store_true",
        help="also train each modality alone, early and late fusion, one dense expert and "
        "gradient boosting, and print a table",
    )


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "weights", type=_path, metavar="RUN", help="the folder that train wrote, or its weights.pt"
    )
    _add_table_arguments(
        parser,
        "the samples to predict, scored if they have outcomes (default: each subject at its last "
        "event)",
    )
    parser.add_argument(
        "--out",
        type=_path,
        required=True,
        metavar="FILE",
        help="CSV, or Parquet if it ends in .parquet; an earlier one is kept as FILE.earlier-N",
    )
    parser.add_argument(
        "--explain",
        action="store_true",
        help="add the change in each prediction without each modality, and its experts",
    )


class _Columns(argparse.Action):
    """Collects `ROLE=NAME` into the `columns` of `read_tables`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        columns = namespace.columns = namespace.columns or {}
        for pair in values:
            role, equals, name = pair.partition("=")
            if not equals or (role in columns and role != "label"):
                raise argparse.ArgumentError(self, f"must be ROLE=NAME once a role, got {pair!r}")
            columns[role] = [*columns.get(role, []), name] if role == "label" and name else name


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("must be a path, and is empty")
    return Path(text).expanduser()


def _whole_number(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {lowest} to {highest}, got {text!r}"
            )
        return int(text)

    return parse


def _device(text: str) -> str:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if text not in present:
        raise argparse.ArgumentTypeError(f"this machine has {', '.join(present)}, got {text!r}")
    return text
