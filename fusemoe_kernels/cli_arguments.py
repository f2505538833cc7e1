"""The arguments of the `fusemoe-kernels` command, and their help."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fusemoe_kernels.data.schema import TASKS
from fusemoe_kernels.ops.gate.gating import GATES
from fusemoe_kernels.training.recipe import Recipe

PROGRAM = "fusemoe-kernels"
TABLES = ("events", "labels", "static")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(PROGRAM, description="Fused kernels for FuseMoE.")
    commands = whole.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.add_argument(
            "--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)"
        )
        if name != "check":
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
    _add_train_arguments(command("train", summary))
    summary = "write a trained run's predictions for other tables"
    _add_predict_arguments(command("predict", summary))
    summary = "train with three gates and three seeds, and print a table"
    _add_fitting_arguments(command("compare-gates", summary))
    return whole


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
        tables.add_argument(flag(name), type=_path, metavar="PATH", help=text)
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
