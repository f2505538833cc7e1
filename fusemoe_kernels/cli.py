"""The `fusemoe-kernels` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from fusemoe_kernels.demo.cohort import physionet_cohort, simulated_cohort
from fusemoe_kernels.demo.gate_table import gate_table
from fusemoe_kernels.demo.run import train
from fusemoe_kernels.ops.gate.gating import GATES
from fusemoe_kernels.training.recipe import Recipe

PROGRAM = "fusemoe-kernels"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if arguments.command == "check":
        from fusemoe_kernels.check import run

        return run(arguments.device, arguments.all)
    threads_before = torch.get_num_threads()
    try:
        torch.set_num_threads(arguments.threads)
        _run_training(arguments)
    except (OSError, ValueError, FloatingPointError) as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
    finally:
        torch.set_num_threads(threads_before)
    return 0


def _run_training(arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if arguments.cuda_graph and device.type != "cuda":
        raise ValueError(f"--cuda-graph needs a CUDA device, got {device}")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # a graph is captured on the current device
    if arguments.physionet is None:
        cohort = simulated_cohort()
    else:
        print(f"Reading set-a and set-b from {arguments.physionet}", file=sys.stderr)
        cohort = physionet_cohort(arguments.physionet)

    graph = arguments.cuda_graph
    if arguments.command == "train":
        recipe = Recipe(gate=arguments.gate, epochs=arguments.epochs)
        out = (arguments.out or Path("runs", cohort.name)).expanduser()
        train(cohort, recipe, out, seed=arguments.seed, device=device, cuda_graph=graph)
    else:
        print(gate_table(cohort, Recipe(epochs=arguments.epochs), device=device, cuda_graph=graph))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, description="Fused kernels for FuseMoE.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.add_argument(
            "--device", type=_device, help="cpu, cuda or cuda:N (default: a GPU if there is one)"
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
    training = command("train", "train FuseMoE to predict ICU mortality, and score it")
    comparing = command(
        "compare-gates", "train with three gates and three seeds, and print a table"
    )
    for own in (training, comparing):
        own.add_argument(
            "--physionet",
            type=Path,
            metavar="DIR",
            help="the folder with PhysioNet 2012's set-a and set-b, as archives or unpacked, and "
            "their Outcomes files (default: a simulated cohort)",
        )
        own.add_argument(
            "--epochs",
            type=_whole_number(1, 100_000),
            default=Recipe.epochs,
            metavar="N",
            help="for each model (default: %(default)s)",
        )
        # The model's operations are so short that a second thread gains little, and waiting for
        # one that shares its core with another program costs several times the whole step.
        own.add_argument(
            "--threads",
            type=_whole_number(1, 1024),
            default=1,
            metavar="N",
            help="CPU threads; more help only on idle cores (default: %(default)s)",
        )
        own.add_argument(
            "--cuda-graph", action="store_true", help="replay each step from a CUDA graph"
        )
    training.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="for the metrics, weights and figures; an earlier run's move to DIR/earlier-N "
        "(default: runs/simulated or runs/physionet)",
    )
    training.add_argument(
        "--seed",
        type=_whole_number(0, 2**63 - 1),
        default=0,
        metavar="N",
        help="of the folds, weights, batches and dropout (default: %(default)s)",
    )
    training.add_argument(
        "--gate", choices=GATES, default=Recipe.gate, help="(default: %(default)s)"
    )
    return parser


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
