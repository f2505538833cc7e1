"""Installs the committed sources as users would, each time in a fresh environment elsewhere."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OLDEST, NEWEST = ["torch==2.11.0", "numpy<2.4"], ["torch", "numpy"]

# Every family's kernels, once: emulation is too slow for `check`.
ONE_STEP = """
import sys
sys.modules["numpy"] = None  # its BLAS may be told to use this machine's instructions
import torch, fusemoe_kernels as fk, fusemoe_kernels._native as native
model = fk.nn.FuseMoE({"a": 3}, 1, width=16, depth=1, num_queries=4)
inputs = {"a": (torch.randn(2, 5, 3), torch.rand(2, 5), torch.rand(2, 5, 3) < 0.5)}
found, aux_loss = model(inputs)
(found.sum() + aux_loss).backward()
with fk.use_backend("reference"):
    print(native.instruction_set(), torch.allclose(found, model(inputs)[0], atol=1e-5))
"""


def run(*command, cwd, **variables):
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "TRITON", "FUSEMOE"))
    }
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


class Environment:
    def __init__(self, folder, requirements):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
        # uv links torch's gigabytes from its cache. The package itself goes in through pip.
        run("uv", "pip", "install", "--python", self.python, *requirements, cwd=folder)

    def pip(self, *arguments, **variables):
        run(self.python, "-m", "pip", *arguments, cwd=self.folder, **variables)

    def command(self, *arguments):
        return run(self.python.with_name("fusemoe-kernels"), *arguments, cwd=self.folder)

    def check_and_train(self):
        assert "reference  " not in self.command("check", "--device", "cpu")
        self.command("train", "--out", "run")
        assert json.loads((self.folder / "run" / "metrics.json").read_text())["test_auroc"] > 0.7

    def obstacle(self, backend, device):
        script = (
            "import torch; from fusemoe_kernels.runtime import availability\n"
            f"print(availability._{backend}_obstacle(torch.device('{device}')))"
        )
        return run(self.python, "-c", script, cwd=self.folder)


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """An sdist, and the wheel built from it."""
    folder = tmp_path_factory.mktemp("distributions")
    run("git", "clone", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", ".", "source", cwd=folder)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.mark.parametrize("torch_version", [OLDEST, NEWEST], ids=["oldest", "newest"])
def test_one_wheel_runs_under_each_torch(distributions, torch_version, tmp_path):
    environment = Environment(tmp_path, torch_version)
    environment.pip("install", distributions[1])
    environment.check_and_train()
    assert list(tmp_path.glob("venv/lib/*/site-packages/fusemoe_kernels/py.typed"))
    assert list(tmp_path.glob("venv/lib/*/site-packages/fusemoe_kernels-*/licenses/LICENSE"))


def test_an_sdist_gets_the_cuda_kernels_without_a_toolkit(distributions, tmp_path):
    environment = Environment(tmp_path, NEWEST)
    environment.pip("install", distributions[0], CUDACXX="no-such-nvcc")
    environment.check_and_train()
    run(environment.python, "-c", "from fusemoe_kernels._native.cuda import probe", cwd=tmp_path)


def test_a_git_url_without_nvcc_or_triton_says_what_it_lacks(tmp_path):
    environment = Environment(tmp_path, NEWEST)
    environment.pip("install", f"git+{ROOT.as_uri()}", FUSEMOE_CUDA="0")
    environment.pip("uninstall", "--yes", "triton")
    environment.check_and_train()
    assert "built without nvcc" in environment.obstacle("native", "cuda")
    assert "Triton is not installed" in environment.obstacle("triton", "cuda")


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user"
)
@pytest.mark.parametrize(("processor", "expected"), [("Haswell", "avx2"), ("Nehalem", "baseline")])
def test_the_wheel_runs_on_older_processors(distributions, processor, expected, tmp_path):
    environment = Environment(tmp_path, NEWEST)
    environment.pip("install", distributions[1])
    emulated = ("qemu-x86_64", "-cpu", processor, environment.python)
    assert run(*emulated, "-c", ONE_STEP, cwd=tmp_path).count(f"{expected} True") == 1


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs an Arm cross compiler")
def test_the_cpu_kernels_compile_for_arm(tmp_path):
    options = (
        "-std=c++17",
        "-O1",
        "-fopenmp",
        "-DFK_ISA=baseline",
        f"-I{ROOT / 'csrc'}",
        "-shared",
        "-fPIC",
    )
    run(
        "aarch64-linux-gnu-g++",
        *options,
        *ROOT.glob("csrc/cpu/**/*.cpp"),
        "-o",
        "arm.so",
        cwd=tmp_path,
    )
