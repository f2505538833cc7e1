"""What ten times the tokens, keys or channels cost, on data larger than the caches."""

import statistics

import pytest
import torch

from benchmarks import machine
from benchmarks.cases import attention, moe
from benchmarks.catalog import MAIN_DTYPE
from benchmarks.measure import Runner

# what grows: (builder, the smaller shape, the axis that grows)
GROWTH = {
    "attention, keys": (attention.attention, (64, 4, 48, 1600, 16, 60, 0.6), 3),
    "attention, channels": (attention.attention, (128, 4, 128, 400, 16, 100, 0.6), 5),
    "gate, tokens": (moe.gate, (70_000, 128, 0, 16, 4), 0),
    "routing, tokens": (moe.routing, (40_000, 256, 0, 16, 2), 0),
    "experts, tokens": (moe.experts, (70_000, 128, 256, 16, 2), 0),
}
TURNS = 5


def seconds_of_a_turn(runner):
    runner()  # finds the caches and the free pages cold after the other size's turn
    runner.samples.clear()
    for _ in range(3):
        runner.sample()
    return runner.gpu_seconds() or runner.seconds


@pytest.mark.parametrize("name", GROWTH, ids=lambda name: name.replace(", ", "-"))
def test_scaling(name, request):
    build, shape, axis = GROWTH[name]
    runners = []
    for factor in (1, 10):
        torch.manual_seed(0)
        grown = (*shape[:axis], shape[axis] * factor, *shape[axis + 1 :])
        runner = Runner(build(grown, MAIN_DTYPE, machine.DEVICE).ours, True, False, machine.DEVICE)
        outputs, grads = runner()
        assert all(x.isfinite().all() for x in (*outputs, *grads))
        del outputs, grads
        runners.append(runner)
    ratios = []
    for _ in range(TURNS):  # a ratio for each turn, since the machine's speed drifts
        time, grown_time = map(seconds_of_a_turn, runners)
        ratios.append(grown_time / time)
    memory, grown_memory = (runner.peak_bytes()[0] for runner in runners)
    request.config.growth[name] = {
        "from": shape[axis],
        "time": round(statistics.median(ratios), 1),
        "memory": memory and round(grown_memory / memory, 1),
    }
