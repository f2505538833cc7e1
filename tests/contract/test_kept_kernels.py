"""Launches that skip Triton's JIT, or repeat a recording, must be those that the JIT would make."""

import contextlib
import random
from unittest import mock

import pytest
import torch

import fusemoe_kernels as fk
from tests.contract.subjects import LAYERS, OPERATIONS, assert_same_bits, map_tensors, step
from tests.support.offline import in_compiler_process
from tests.support.simulator.card import run_simulated, simulated_gpu
from tests.support.targets import TRITON, on_targets

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.compiler import CompiledKernel  # noqa: E402

from fusemoe_kernels.runtime import triton_launch  # noqa: E402
from fusemoe_kernels.runtime.triton_launch import launch, run_launcher  # noqa: E402


@triton.jit
def add_kernel(out, x, number, N: tl.constexpr = 4):
    at = tl.arange(0, N)
    tl.store(out + at, number if x is None else tl.load(x + at) + number)


def add(out, x, number, warps):
    launch(add_kernel, 1, out, x, number, warps=warps)


def add_by_jit(out, x, number, warps):
    options = triton_launch.toolchain(triton.runtime.driver.active.get_current_device()).options
    add_kernel[(1,)](out, x, number, num_warps=warps, num_stages=2, **options)


def add_by_recording(*arguments):
    with mock.patch.object(triton_launch, "CALLS_BEFORE_RECORDING", 0):
        run_launcher(add, torch.device("cpu"), arguments)


@contextlib.contextmanager
def watching(architecture=90):
    """Yields the simulator's launcher and the JIT's way to it, as mocks that still do the work."""
    spy = lambda name: mock.patch.object(  # noqa: E731
        CompiledKernel, name, autospec=True, side_effect=getattr(CompiledKernel, name)
    )
    with simulated_gpu(architecture), spy("run") as run, spy("launch_metadata") as slow_path:
        yield run, slow_path


def compare_with_the_jit():
    out, x = torch.zeros(4), torch.arange(8.0)
    numbers = [1, 3, 16, 0, -1, 2**31, 2**31 + 1, 3.0, True, tl.constexpr(3), tl.constexpr(5)]
    cases = [(out, x, number, 1) for number in numbers]
    cases += [(out, other, 3, 1) for other in (x[1:5], x[4:], x.half(), None)] + [(out, x, 3, 2)]

    def observe(run, function, case):
        out.zero_()
        function(*case)
        kernel, *given = run.call_args.args
        values = [v.data_ptr() if torch.is_tensor(v) else repr(v) for v in given[9:]]
        return kernel.hash, given[:6], values, out.tolist()

    for architecture, own in ((90, cases), (80, cases[:1])):
        with watching(architecture) as (run, slow_path):
            for case in own:
                add_by_recording(*case)
            for case in random.Random(0).sample(own, len(own)):
                expected = observe(run, add_by_jit, case)
                slow_path.reset_mock()
                assert observe(run, add, case) == expected, case
                assert observe(run, add_by_recording, case) == expected, case
                assert not slow_path.called
    with mock.patch.object(triton.knobs.runtime, "debug", True), watching() as (run, _):
        expected = observe(run, add_by_jit, cases[0]), observe(run, add, cases[0])
        assert expected == (observe(run, add_by_recording, cases[0]),) * 2


def test_odd_and_misaligned_arguments_get_the_variant_that_the_jit_picks():
    in_compiler_process(compare_with_the_jit)


def launch_under_tools():
    case = torch.zeros(4), torch.arange(4.0), 3, 1
    runtime = triton.knobs.runtime
    with watching() as (run, slow_path):
        add_by_recording(*case)
        for place, chain in ((8, runtime.launch_enter_hook), (9, runtime.launch_exit_hook)):
            with mock.patch.object(chain, "calls", [print]):
                add_by_recording(*case)
            assert run.call_args.args[place] is chain
            assert run.call_args.args[7].get()["name"] == "add_kernel"

        jit = triton.JITFunction.run
        for tool, function in [
            (mock.patch.object(triton_launch, "_NEWER_TRITON", True), add_by_recording),
            (
                mock.patch.object(triton.JITFunction, "run", lambda *a, **k: jit(*a, **k)),
                add_by_recording,
            ),
            (mock.patch.object(triton_launch, "_runtime", object()), add_by_recording),
            (mock.patch.object(add_kernel, "pre_run_hooks", [lambda *_, **__: None]), add),
        ]:
            slow_path.reset_mock()
            case[0].zero_()
            with tool:
                function(*case)
            assert slow_path.called and case[0].tolist() == [3, 4, 5, 6]


def test_hooks_and_unknown_releases_keep_tritons_own_path():
    in_compiler_process(launch_under_tools)


@on_targets(TRITON)
def test_calls_past_the_recording_on_this_device_or_in_the_interpreter(target, monkeypatch):
    monkeypatch.setattr(triton_launch, "CALLS_BEFORE_RECORDING", 1)
    for logits in torch.randn(4, 4, 5, device=target.device):
        assert torch.equal(fk.topk_select(logits, 2).indices, logits.topk(2).indices)


def shifted(x):
    """The same values, one element past an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def replay_subject(name, dtype):
    (subject,) = [subject for subject in OPERATIONS + LAYERS if subject.name == name]
    module, first = subject.make(dtype=dtype)
    second = subject.arguments(9, dtype=dtype)
    inputs = [first, second, map_tensors(shifted, first), map_tensors(shifted, second)]
    with mock.patch.object(triton_launch, "_jit_switches", lambda: None):
        expected = [step(module, arguments) for arguments in inputs]
    with (
        mock.patch.object(triton_launch, "CALLS_BEFORE_RECORDING", 0),
        mock.patch.object(triton_launch, "_recordings", {}) as recordings,
    ):
        for arguments, own in zip(inputs, expected, strict=True):
            assert_same_bits(step(module, arguments), own)
    assert recordings
    return [key[0].__name__ for key, found in recordings.items() if found is None]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        *("attention", "attention-dropout", "gate", "select-and-balance"),
        *("linear", "ffn", "ffn-wide", "MultiTimeAttention"),
    ],
)
def test_every_launcher_is_recorded_and_replays_the_same_bits(name, dtype):
    assert run_simulated(replay_subject, name, dtype).result == []
