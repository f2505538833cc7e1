"""`fusemoe-kernels train` without tables: a run on a cohort that also times its step."""

import dataclasses
from pathlib import Path
from typing import Any

from fusemoe_kernels.demo.cohort import Cohort
from fusemoe_kernels.demo.timing import step_milliseconds
from fusemoe_kernels.training import run
from fusemoe_kernels.training.fitting import Fit, Trainer
from fusemoe_kernels.training.problem import Problem


def train_on_cohort(trainer: Trainer, cohort: Cohort, out: Path, compare: bool = False) -> None:
    """Print the run's results, and write them to the folder `out`."""

    def time_steps(fit: Fit) -> dict[str, Any]:
        fused = step_milliseconds(trainer, fit, "auto")
        eager = dataclasses.replace(trainer, cuda_graph=False)
        reference = step_milliseconds(eager, fit, "reference")
        print(
            f"Step time: {fused:.1f} ms, against {reference:.1f} ms on the plain PyTorch "
            f"references ({reference / fused:.1f}x),\n"
            "  which compute as the research code does and are not tuned"
        )
        return {"cohort": cohort.name, "step_ms": fused, "reference_step_ms": reference}

    problem, test = (Problem.from_records(data, "died") for data in (cohort.train, cohort.test))
    run.train(trainer, problem, out, test=test, compare=compare, extra_metrics=time_steps)
