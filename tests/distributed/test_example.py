"""The example script, started by torchrun as its docstring says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed.worlds import TIMEOUT_SECONDS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def losses(ranks, *options):
    """The loss at each step that the script prints."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [*command, ROOT / "examples/expert_parallel.py", *options],
        env=os.environ | loopback,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            launcher.terminate()  # unlike kill, this lets torchrun stop its workers
    assert launcher.returncode == 0
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def test_it_learns(tmp_path):
    found = losses(2, "--steps=20", f"--checkpoint={tmp_path}")
    assert found[20] < 0.3 < 0.6 < found[1]


def test_a_two_by_two_mesh_resumes_on_one_rank(tmp_path):
    losses(4, "--expert-ranks=2", "--steps=20", f"--checkpoint={tmp_path}")
    assert losses(1, "--steps=1", f"--checkpoint={tmp_path}")[21] < 0.3
