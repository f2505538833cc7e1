"""Threads, forks and the import."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusemoe_kernels as fk
from tests.contract.subjects import (
    MODEL,
    SUBJECTS,
    assert_close,
    assert_same_bits,
    map_tensors,
    on_subjects,
    step,
)


@pytest.fixture
def several_threads(set_threads):
    set_threads(3)


@on_subjects(
    [s for s in SUBJECTS if "dropout" not in s.name and "ffn" not in s.name], interpreted=False
)
def test_calls_from_several_threads(subject, target, several_threads):
    module, arguments = subject.make(150, target.device)
    expected = step(module.eval(), arguments)

    def own_step(_):
        return step(copy.deepcopy(module), map_tensors(torch.clone, arguments), seed=None)

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(own_step, range(6)):
            assert_same_bits(found, expected)


def test_use_backend_belongs_to_its_thread(launches):
    indices = torch.zeros(3, 1, dtype=torch.int64)
    with fk.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        fk.route(indices, 2)
        assert not launches
        pool.submit(fk.route, indices, 2).result()
        assert launches == [("plan_routes", "native")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_after_threaded_kernels(several_threads):
    module, arguments = MODEL.make(200)
    module.eval()

    @torch.no_grad()
    def predict(_):
        return module(*arguments)[0]

    expected = predict(None)
    loader = torch.utils.data.DataLoader(
        range(2), collate_fn=predict, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert_close(list(loader), [expected] * 2)


def test_the_import_needs_only_torch():
    script = """
import sys, torch
before = set(sys.modules)
import fusemoe_kernels as fk
fk.nn.MoE(8, 8, 4)(torch.randn(5, 8))[0].sum().backward()
added = set(sys.modules) - before
packages = {name.split(".")[0] for name in added} - {"torch", *sys.stdlib_module_names}
print(packages, added & {"torch._dynamo", "torch.distributed.tensor"}, torch.cuda.is_initialized())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == "{'fusemoe_kernels'} set() False"
