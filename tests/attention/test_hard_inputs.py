"""Inputs that have broken other attention kernels."""

from unittest import mock

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.ops.attention import operators
from tests.attention.cases import assert_same_bits, check, make_inputs, results
from tests.support.targets import CPU, KERNEL_TARGETS, TRITON, on_targets


def shift_scores(inputs, shifts):
    """Add about shifts[j] to key j's scores, at scale 1."""
    inputs["query"].detach()[..., 0] = 1
    inputs["key"].detach()[..., 0] = shifts


@pytest.mark.parametrize("gap", [45, 65, 3000])
def test_far_apart_channels(target, dtype, gap):
    inputs = make_inputs(target.device, dtype, keys=12, channels=4)
    inputs["mask"][:] = True
    inputs["mask"][:, :6, 1:3] = False
    inputs["mask"][:, 9:, 1] = False
    shift_scores(inputs, torch.tensor([gap] * 6 + [0] * 6))
    check(inputs, scale=1.0)


def far_apart_keys(device, dtype, offset, queries):
    """More keys than a tile holds, so that the running maximum moves."""
    inputs = make_inputs(
        device, dtype, batch=1, queries=queries, keys=70, channels=2, mask="crowded"
    )
    inputs["mask"][:, ::2, 0] = inputs["mask"][:, 1::2, 1] = False
    inputs["value"].detach().add_(2)
    inputs["query"].detach()[..., 0] = 0
    inputs["key"].detach()[..., 0] = torch.tensor([offset, -offset] * 35)
    return inputs


@pytest.mark.parametrize(("offset", "dropout_p"), [(30, 0), (800, 0.2)])
def test_far_apart_keys_with_close_scores(target, dtype, offset, dropout_p):
    check(far_apart_keys(target.device, dtype, offset, queries=16), dropout_p=dropout_p)


@on_targets(CPU + TRITON)
@pytest.mark.parametrize("dropout_p", [0, 0.2])
def test_far_apart_keys_and_few_queries(target, dropout_p):
    for _ in range(20 if target in CPU else 1):
        check(far_apart_keys(target.device, torch.float32, 800, queries=5), dropout_p=dropout_p)


def leading_key(device, dtype, lead, **options):
    inputs = make_inputs(device, dtype, batch=1, **options)
    inputs["mask"][:, 1] = True
    inputs["query"].detach().mul_(0.3)
    shift_scores(inputs, lead * (torch.arange(9) == 1))
    return inputs


@pytest.mark.parametrize(("mask", "dropout_p"), [("crowded", 0), ("steps", 0), ("crowded", 0.2)])
@pytest.mark.parametrize("lead", [20, 1000])
def test_one_key_takes_all_the_weight(target, dtype, mask, dropout_p, lead):
    inputs = leading_key(target.device, dtype, lead, queries=16, channels=4, mask=mask)
    check(inputs, scale=1.0, dropout_p=dropout_p)


def test_a_leading_key_in_a_channel_far_below_the_others(target):
    inputs = leading_key(target.device, torch.float32, 15, channels=2, mask="full")
    inputs["mask"][:] = torch.stack([torch.arange(9) == 0, torch.arange(9) > 0], 1)
    shift_scores(inputs, torch.tensor([65, -10] + [-25] * 7))
    check(inputs, scale=1.0)


@pytest.mark.parametrize(
    "options",
    [dict(mask="steps"), dict(grads=("key",)), dict(head_dim=136), dict(channels=40)],
    ids=str,
)
def test_a_very_large_query_attends_to_one_key(target, dtype, options):
    inputs = make_inputs(target.device, dtype, batch=1, **dict(channels=4, mask="full") | options)
    inputs["query"].detach()[:, :, 0, -4:] *= 10_000
    check(inputs)


def test_close_values_far_from_one_that_is_not_attended_to(target, dtype):
    inputs = make_inputs(target.device, dtype, queries=24, channels=4, mask="full")
    inputs["value"].detach().add_(64)[:, 1] = 0.3
    shift_scores(inputs, -25 * (torch.arange(9) == 1))
    check(inputs, scale=1.0)


@on_targets(TRITON)
@pytest.mark.parametrize(("gap", "underflowing"), [(45, []), (70, [1])])
def test_only_channels_that_underflow_leave_the_tensor_cores(target, gap, underflowing):
    query, key, value, mask = make_inputs(target.device, batch=1, channels=3, grads=()).values()
    mask[:] = torch.stack([torch.arange(9) < 4, torch.arange(9) >= 4, torch.arange(9) < 0], 1)
    shift_scores({"query": query.mul_(0.3), "key": key}, gap * (torch.arange(9) < 4))
    *_, stats, _ = operators.attend("triton", query, key, value, mask, None, 1.0, 0.0, False)
    # The cell kernel negates the inverse denominators that it finds.
    assert (stats[0, 0, :, 16:19] < 0).any(0).nonzero().flatten().tolist() == underflowing


@pytest.mark.parametrize(("value_size", "grad_size"), [(1e-9, 1e-9), (1e9, 1e6)])
def test_weak_channels_with_tiny_or_huge_numbers(target, value_size, grad_size):
    inputs = make_inputs(target.device, batch=1, channels=2, mask="full")
    inputs["mask"][0, :4, 1] = False
    shift_scores(inputs, 50.0 * (torch.arange(9) < 4))
    grad = torch.randn(1, 5, 1, 2, device=target.device)
    plain = results(inputs, grad, scale=1.0)
    inputs["value"].detach().mul_(value_size)
    sizes = value_size, value_size * grad_size, value_size * grad_size, grad_size
    scaled = results(inputs, grad * grad_size, scale=1.0)
    for found, expected, size in zip(scaled, plain, sizes, strict=True):
        torch.testing.assert_close(found / size, expected, atol=1e-4, rtol=1e-4)


@on_targets(TRITON)
@pytest.mark.parametrize(("mask", "dropout_p"), [("cells", 0), ("cells", 0.2), ("steps", 0)])
def test_programs_that_take_several_tiles(target, mask, dropout_p, monkeypatch):
    """So they do in large calls. The second word of channels has one that underflows."""
    monkeypatch.setattr("fusemoe_kernels.ops.attention.gpu.launchers.split_work", lambda *_: (1, 1))
    queries = 20 if dropout_p else 70
    inputs = make_inputs(
        target.device, torch.bfloat16, batch=1, queries=queries, keys=70, channels=66, mask=mask
    )
    if mask == "cells":
        inputs["mask"] &= torch.rand_like(inputs["mask"], dtype=torch.float32) < 0.1
        inputs["mask"][0, 0] = torch.arange(66) != 65
        inputs["mask"][0, [1, 69], 65] = True
        shift_scores(inputs, 70.0 * (torch.arange(70) == 0))
    check(inputs, scale=1.0, dropout_p=dropout_p)


@on_targets(TRITON)
@pytest.mark.parametrize(
    ("mask", "dropout_p", "dtype", "merges"),
    [
        ("cells", 0, torch.float32, ["tensor_merge_kernel", "cell_merge_kernel"]),
        ("cells", 0.2, torch.bfloat16, ["cell_merge_kernel"]),
        ("steps", 0, torch.float16, ["tensor_merge_kernel"]),
    ],
)
def test_a_forward_pass_that_splits_its_keys(target, mask, dropout_p, dtype, merges, monkeypatch):
    """So it does for a few long series. One channel underflows, one is empty, and so is a split."""
    from fusemoe_kernels.ops.attention.gpu import launchers, tiles

    monkeypatch.setattr(tiles, "LEAST_SPLIT_KEYS", 32)
    monkeypatch.setattr(launchers, "launch", launch := mock.Mock(wraps=launchers.launch))
    sizes = dict(batch=1, heads=1 if dropout_p else 2, keys=130, channels=18)
    inputs = make_inputs(target.device, dtype, **sizes, mask=mask)
    inputs["mask"][:, 96:] = False
    if mask == "cells":
        inputs["mask"] &= torch.rand_like(inputs["mask"], dtype=torch.float32) < 0.2
        inputs["mask"][0, 70] = torch.arange(18) != 17
        inputs["mask"][0, [1, 69], 17] = True
        inputs["mask"][..., 3] = False
        shift_scores(inputs, 70.0 * (torch.arange(130) == 70))
    check(inputs, scale=1.0, dropout_p=dropout_p, empty="mean")
    kernels = [call.args[0].fn.__name__ for call in launch.call_args_list]
    assert [name for name in kernels if "merge" in name] == merges


@on_targets(TRITON)
@pytest.mark.parametrize("channels", [3, 32])
def test_narrow_tiles_of_channels(target, channels, monkeypatch):
    """A large batch of small series takes them."""
    monkeypatch.setattr("fusemoe_kernels.ops.attention.gpu.launchers.SMALL_WORK", 0)
    inputs = make_inputs(target.device, channels=channels)
    check(inputs)
    check(inputs, dropout_p=0.2)


@pytest.mark.parametrize("mask", ["cells", "crowded", "steps"])
@pytest.mark.parametrize("dropout_p", [0, 0.2])
def test_keys_that_share_a_large_offset(target, dtype, mask, dropout_p):
    inputs = make_inputs(target.device, dtype, keys=40, channels=2 if dropout_p else 16, mask=mask)
    inputs["query"].detach()[..., :2] = 0  # so that the scores themselves stay small
    inputs["key"].detach()[..., :2] += torch.tensor([40, -40], device=target.device)
    check(inputs, dropout_p=dropout_p)


@pytest.mark.parametrize(("mask", "channels"), [("cells", 140), ("crowded", 16)])
def test_channels_that_are_far_for_only_some_queries(target, mask, channels):
    inputs = make_inputs(target.device, batch=1, queries=70, keys=20, channels=channels, mask=mask)
    inputs["mask"][:, 0] = True
    inputs["mask"][:, 0, [3, channels - 5]] = False
    inputs["query"].detach()[..., 0] = 10.0 * (torch.arange(70) == 66)
    inputs["key"].detach()[..., 0] = 12.0 * (torch.arange(20) == 0)
    check(inputs, scale=1.0)


@pytest.mark.parametrize("shift", [-1e30, -1e4, 1e4, 1e30])
def test_huge_scores(target, shift):
    inputs = make_inputs(target.device, head_dim=1, channels=3, grads=("value",))
    shift_scores(inputs, shift * torch.linspace(1, 2, 9))
    check(inputs, scale=0.7)


@pytest.mark.parametrize("mask", ["cells", "crowded", "steps"])
@pytest.mark.parametrize("dropout_p", [0, 0.2])
def test_what_is_masked_does_not_exist(target, mask, dropout_p):
    inputs = make_inputs(target.device, channels=2 if dropout_p else 16, mask=mask)
    inputs["mask"][:, 2] = False
    clean = results(inputs, dropout_p=dropout_p)
    seen = inputs["mask"].view(2, 9, -1)
    for b, poison in enumerate([torch.nan, torch.inf]):
        inputs["value"].detach()[b].masked_fill_(~seen[b], poison)
        inputs["key"].detach()[b].masked_fill_(~seen[b].any(1, keepdim=True), poison)
    assert_same_bits(results(inputs, dropout_p=dropout_p), clean)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["key", "value"])
@pytest.mark.parametrize("channels", [2, 8])
def test_an_observed_nan_spoils_only_its_own_channel(target, name, poison, channels):
    inputs = make_inputs(target.device, batch=1, channels=channels, grads=())
    inputs["mask"][:] = True
    inputs["mask"][0, 4, 1:] = False
    inputs["query"].abs_()
    clean = fk.mtand_attention(**inputs)
    inputs[name][..., 4, 0] = poison
    out = fk.mtand_attention(**inputs)
    assert not out[..., 0].isfinite().any()
    torch.testing.assert_close(out[..., 1:], clean[..., 1:])


@pytest.mark.parametrize("mask", ["cells", "crowded"])
def test_softmax_over_nothing(target, mask):
    inputs = make_inputs(target.device, shared=(), mask=mask)
    before, *_ = results(inputs)
    inputs["mask"][1] = False
    inputs["mask"][0, :, 2] = False
    out, *grads = results(inputs)
    assert not out[1].any() and not out[0, ..., 2].any()
    assert not any(grad[1].any() for grad in grads)
    torch.testing.assert_close(out[0, ..., 3:], before[0, ..., 3:])


@pytest.mark.parametrize("dropout_p", [0, 0.2])
def test_lone_observations(target, dtype, dropout_p):
    inputs = make_inputs(target.device, dtype, keys=4, channels=4)
    inputs["mask"][:] = torch.eye(4)
    check(inputs, dropout_p=dropout_p)


@pytest.mark.parametrize("size", ["batch", "heads", "queries", "keys", "head_dim", "channels"])
@pytest.mark.parametrize("options", [{}, dict(empty="mean", dropout_p=0.5)], ids=str)
def test_a_size_of_zero(target, size, options):
    check(make_inputs(target.device, **{"channels": 2, size: 0}), **options)


def test_dropping_everything(target):
    found = results(make_inputs(target.device, channels=2), dropout_p=1.0)
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("mask", ["cells", "crowded", "steps"])
@pytest.mark.parametrize("centre", [0, 30_000])
def test_float16_range(target, mask, centre):
    inputs = make_inputs(target.device, torch.float16, queries=2, mask=mask)
    inputs["value"].detach().mul_(300 if centre else 3000).add_(centre)
    check(inputs)


def test_an_outlier_that_is_not_attended_to_costs_no_digits(target, dtype):
    inputs = make_inputs(target.device, dtype, mask=None, grads=())
    shift_scores(inputs, -60.0 * (torch.arange(9) == 0))
    inputs["value"][:, 0] = 60_000
    check(inputs, scale=1.0)


def scattered(x):
    """The same numbers at an odd offset, with every stride doubled."""
    wide = x.new_zeros(*x.shape, 2)[..., 1]
    return wide.copy_(x)


LAYOUTS = {
    "scattered": scattered,
    "columns first": lambda x: x.mT.contiguous().mT,
    "heads side by side": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
}


@pytest.mark.parametrize(
    ("target", "mask"),
    [(each, "cells") for each in KERNEL_TARGETS] + [(CPU[0], "crowded"), (CPU[0], "full")],
    ids=str,
    indirect=["target"],
)
def test_any_strides(target, mask):
    inputs = make_inputs(target.device, heads=2, head_dim=16, channels=16, mask=mask)
    grad = torch.randn(2, 5, 2, 16, device=target.device)
    expected = results(inputs, grad)
    for layout in LAYOUTS.values():
        moved = {
            name: layout(x.detach()).requires_grad_(x.requires_grad) for name, x in inputs.items()
        }
        torch.testing.assert_close(results(moved, layout(grad)), expected, atol=1e-6, rtol=1e-6)


def test_expanded_inputs_and_gradient(target):
    inputs = make_inputs(target.device, channels=1, mask="column")
    shapes = {"query": (2, 3, 5, 8), "key": (2, 3, 9, 8), "value": (2, 9, 4), "mask": (2, 9, 4)}
    wide = {name: x.expand(shapes[name]) for name, x in inputs.items()}
    grad = torch.ones((), device=target.device).expand(2, 5, 3, 4)
    copies = {name: x.contiguous() for name, x in wide.items()}
    assert_same_bits(results(wide, grad), results(copies, grad.contiguous()))


@pytest.mark.parametrize("mask_dtype", [torch.float32, torch.float64, torch.int64, torch.uint8])
def test_numeric_masks(target, mask_dtype):
    inputs = make_inputs(target.device, grads=())
    numeric = inputs | {"mask": inputs["mask"].to(mask_dtype) * 2}
    assert torch.equal(fk.mtand_attention(**numeric), fk.mtand_attention(**inputs))


def test_inputs_are_not_written_and_the_output_may_be(target):
    inputs = make_inputs(target.device)
    copies = [x.clone() for x in inputs.values()]
    expected = results(inputs, torch.ones(2, 5, 1, 11, device=target.device))[1:]
    fk.mtand_attention(**inputs).add_(1).sum().backward()
    assert_same_bits(inputs.values(), copies)
    assert_same_bits([inputs[name].grad for name in ("query", "key", "value")], expected)


@on_targets(CPU + TRITON)
def test_what_is_kept_does_not_grow_with_queries_times_keys(target):
    def kept(length):
        sizes = []
        inputs = make_inputs(target.device, batch=1, queries=length, keys=length)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            fk.mtand_attention(**inputs)
        return sum(sizes)

    assert kept(128) <= 4 * kept(32)
