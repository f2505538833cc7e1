"""A recording repeats a launcher on other tensors, or is refused."""

import weakref
from typing import NamedTuple

import pytest
import torch

from fusemoe_kernels.ops.routing.operators import ROUTING
from fusemoe_kernels.runtime import kernel_op, plain
from fusemoe_kernels.runtime.recording import current, record

ELSEWHERE = torch.ones(4)


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


def subtract(pair, out):
    torch.sub(pair.left, pair.right, out=out)


def launcher(x, others, rows, out):
    scratch = x.new_zeros(2, len(x), dtype=torch.float64)
    first, second = scratch.unbind()
    first.add_(x.to(x.dtype), alpha=rows)
    second[: x.shape[0]].copy_(others[1])
    current.recorder.unseen(subtract, Pair(first, second), out)
    current.recorder.add(subtract, Pair(first, second), out)


def test_it_follows_the_places_of_the_arguments_though_one_tensor_took_them_all():
    x, out = torch.randn(4), torch.zeros(4)
    recording = record(launcher, (x, [x, x], 3, out))
    torch.testing.assert_close(out, 2 * x)
    a, b, c, other_out = torch.randn(4, 4)
    recording.replay((a, [b, c], 3, other_out))
    torch.testing.assert_close((other_out, out), (3 * a - c, 2 * x))


@pytest.mark.parametrize(
    "launcher",
    [
        lambda x: x.data_ptr(),
        lambda x: x.tolist(),
        lambda x: bool(x[0]),
        lambda x: x.storage_offset(),
        lambda x: x.add_(ELSEWHERE),
        lambda x: ELSEWHERE.shape,
        lambda x: torch.neg(x, out=x),
        lambda x: x.__setitem__(0, 1),
    ],
)
def test_what_the_signature_does_not_settle_spoils_it(launcher):
    assert record(launcher, (torch.zeros(4),)) is None


def test_it_is_refused_where_torch_hides_its_calls():
    x = torch.ones(4)
    with torch._C.DisableTorchFunction():
        assert record(torch.Tensor.zero_, (x,)) is None
    assert not x.any()


def test_it_holds_no_tensor_and_frees_scratch_after_its_last_use():
    seen, alive = [], []

    def note(tensor):
        alive.append(sum(earlier() is not None for earlier in seen))
        seen.append(weakref.ref(tensor))

    def launcher(x):
        for _ in range(2):
            current.recorder.add(note, x.new_empty(3))

    x = torch.zeros(1)
    recording, storage = record(launcher, (x,)), weakref.ref(x.untyped_storage())
    recording.replay((x,))
    del x
    assert alive == [0, 0] and storage() is None


def test_a_native_kernel_inside_a_launcher_is_repeated():
    def launcher(y, slots, out):
        kernel_op.launch(ROUTING, "sum_choices", "native", y.device, [y, None, slots, out])

    slots, out, y = torch.tensor([[0, 1]]), torch.zeros(1, 3), torch.randn(2, 3)
    record(launcher, (torch.ones(2, 3), slots, out)).replay((y, slots, out))
    torch.testing.assert_close(out[0], y.sum(0))


def test_the_signature_tells_layouts_apart():
    x = torch.zeros(64)
    square = x[:16].view(4, 4)
    unlike = [square, square.T, x[1:17].view(4, 4), [square], (square,), torch.half, torch.bfloat16]
    signatures = [plain.signature_with_layout((argument,)) for argument in unlike]
    assert len(set(signatures) - {None}) == len(unlike)
    assert plain.signature_with_layout((x[4:20].view(4, 4),)) == signatures[0]
