"""One case of the catalog: checked first, then timed in turns with its rivals."""

import itertools

import torch

from benchmarks import machine
from benchmarks.catalog import BOTH
from benchmarks.measure import AGREEMENT, VERY_SLOW_SECONDS, Runner, warm_up_and_check

SECONDS_PER_CASE = 1.0


def prepare(entry, eager=False):
    """The case and its runners, ours first: compiled, warm, and agreeing in their results."""
    torch.manual_seed(0)
    torch.compiler.reset()
    case, backward = entry.build(entry.shape, entry.dtype, machine.DEVICE), entry.direction == BOTH
    chosen = [rival for rival in case.rivals if not (eager and rival.compiled)]
    runners = [Runner(c, backward, case.accumulate, machine.DEVICE) for c in (case.ours, *chosen)]
    tolerance = max(AGREEMENT[entry.dtype], case.tolerance)
    warm_up_and_check(runners[0], runners[1:], tolerance, gradients=case.verify is None)
    if case.verify is not None:
        case.verify()
    return case, runners


def repeat(target, setup, rounds):
    """What pytest-benchmark's `pedantic` does, less its statistics."""
    for _ in range(rounds):
        setup()
        target()


def race(entry, case, runners, repeat=repeat):
    """A row of results for each runner."""
    ours, *rivals = runners
    # A rival that is very slow, or slow and far behind, needs no more samples.
    cutoff = min(max(3 * min(rival.seconds for rival in rivals), 0.1), VERY_SLOW_SECONDS)
    close = [rival for rival in rivals if rival.seconds <= cutoff]
    turn_seconds = sum(runner.seconds * runner.calls_per_turn for runner in (ours, *close))
    turns = min(15, max(2 if turn_seconds > 2 else 5, int(SECONDS_PER_CASE / turn_seconds)))
    our_calls, calls_made = ours.calls_per_turn, itertools.count()

    def rivals_turn():
        if next(calls_made) % our_calls == 0:
            for rival in close:
                for _ in range(rival.calls_per_turn):
                    rival.sample()

    repeat(ours.sample, setup=rivals_turn, rounds=turns * our_calls)
    least_seconds = max(
        case.flops[ours.backward] / machine.arithmetic_peak(entry.dtype),
        case.traffic[ours.backward] / machine.bandwidth(),
    )
    return [_row(entry, runner, least_seconds) for runner in runners]


def _row(entry, runner, least_seconds):
    gpu_seconds, peak_bytes = runner.gpu_seconds(), runner.peak
    return {
        "subject": entry.subject,
        "workload": entry.workload,
        "dtype": str(entry.dtype)[6:],
        "direction": entry.direction,
        "contender": runner.contender.name,
        "wall_ms": 1000 * runner.seconds,
        "gpu_ms": gpu_seconds and 1000 * gpu_seconds,
        "peak_mb": peak_bytes and peak_bytes / 2**20,
        "share_of_limit": least_seconds / (gpu_seconds or runner.seconds) or None,
    }
