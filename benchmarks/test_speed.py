"""Check a case, then time our side and its rivals in turns."""

import itertools

import torch

from benchmarks import machine
from benchmarks.catalog import BOTH
from benchmarks.measure import AGREEMENT, VERY_SLOW_SECONDS, Runner, warm_up_and_check

SECONDS_PER_CASE = 1.0


def test_speed(entry, benchmark, request):
    torch.manual_seed(0)
    torch.compiler.reset()
    case, backward = entry.build(entry.shape, entry.dtype, machine.DEVICE), entry.direction == BOTH
    eager = request.config.getoption("eager")
    chosen = [rival for rival in case.rivals if not (eager and rival.compiled)]
    runners = [Runner(c, backward, case.accumulate, machine.DEVICE) for c in (case.ours, *chosen)]
    ours, *rivals = runners
    warm_up_and_check(ours, rivals, max(AGREEMENT[entry.dtype], case.tolerance))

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

    benchmark.group = entry.subject
    benchmark.pedantic(ours.sample, setup=rivals_turn, rounds=turns * our_calls)

    least_seconds = max(
        case.flops[backward] / machine.arithmetic_peak(entry.dtype),
        case.traffic[backward] / machine.bandwidth(),
    )
    for runner in runners:
        gpu_seconds, peak_bytes = runner.gpu_seconds(), runner.peak
        row = {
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
        request.config.result_rows.append(row)
        benchmark.extra_info[runner.contender.name] = row
