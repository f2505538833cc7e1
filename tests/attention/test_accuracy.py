"""Outputs and every gradient against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from tests.attention.cases import MASKS, check, make_inputs
from tests.support.targets import CPU, HAS_GPU, OLDER_CPUS, TRITON, on_targets


@pytest.mark.parametrize("mask", ["cells", "crowded", "steps", None])
def test_each_dtype(target, dtype, mask):
    check(make_inputs(target.device, dtype, mask=mask, queries=19, keys=27, channels=21))


def test_several_heads_of_several_samples(target):
    check(make_inputs(target.device, batch=3, heads=2))
    check(make_inputs(target.device, batch=2, heads=3, channels=2), dropout_p=0.3)


@pytest.mark.parametrize("mask", ["column", "full"])
def test_other_forms_of_a_step_mask(target, mask):
    check(make_inputs(target.device, mask=mask))


@pytest.mark.parametrize("mask", ["cells", "steps", None])
@pytest.mark.parametrize("empty", ["zero", "mean"])
def test_dropout_drops_what_the_reference_drops(target, mask, empty):
    inputs = make_inputs(target.device, mask=mask, queries=19, channels=3)
    if mask:
        inputs["mask"][1] = False
    check(inputs, dropout_p=0.3, empty=empty)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dropout_in_16_bits(target, dtype):
    check(make_inputs(target.device, dtype, channels=5), dropout_p=0.1)


@on_targets(TRITON)
@pytest.mark.parametrize("dropout_p", [0, 0.3])
def test_wide_embeddings_on_few_keys(target, dropout_p):
    """The kernels are compiled for such a width, and under dropout each key has several rows."""
    sizes = dict(batch=1, queries=16, keys=5, channels=72)
    check(make_inputs(target.device, torch.float16, mask="steps", **sizes), dropout_p=dropout_p)


@pytest.mark.parametrize("mask", ["cells", "steps"])
def test_empty_mean(target, dtype, mask):
    inputs = make_inputs(target.device, dtype, mask=mask, keys=5, channels=19)
    inputs["mask"][1] = False
    check(inputs, empty="mean")


@pytest.mark.parametrize("shared", [(), ("key",), ("query", "key")], ids=str)
@pytest.mark.parametrize("mask", ["cells", None])
def test_shared_query_and_key(target, shared, mask):
    check(make_inputs(target.device, batch=3, shared=shared, mask=mask))


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_one_gradient_alone(target, name):
    check(make_inputs(target.device, grads=(name,)))


@pytest.mark.parametrize("scale", [0.0, -0.7, 2])
def test_scale(target, scale):
    check(make_inputs(target.device), scale=scale)


@pytest.mark.parametrize(
    "sizes",
    [
        dict(queries=1, keys=1, head_dim=1, channels=1),
        dict(queries=70, keys=67, head_dim=37, channels=41, batch=1),
        dict(batch=1, queries=8, keys=5, channels=1024, mask="steps"),
        dict(batch=1, queries=8, keys=7, channels=300),
        dict(head_dim=300),
        dict(head_dim=32, channels=32, mask=None),
    ],
    ids=str,
)
def test_sizes(target, sizes):
    check(make_inputs(target.device, **sizes))


@on_targets(CPU + OLDER_CPUS)
@pytest.mark.parametrize("shared", [(), ("query", "key")], ids=str)
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "mask"),
    [(1, 2, 200, "cells"), (2, 1, 130, "steps"), (70, 1, 20, "cells"), (1, 2, 200, "crowded")],
)
def test_work_cut_into_many_tasks(target, shared, batch, heads, queries, mask):
    sizes = dict(batch=batch, heads=heads, queries=queries, keys=60, head_dim=48, channels=9)
    check(make_inputs(**sizes, mask=mask, shared=shared))


@pytest.mark.parametrize(
    ("target", "keys"),
    [(CPU[0], 16_000)]
    + [(each, 270) for each in TRITON]
    + [pytest.param(each, 16_000, marks=pytest.mark.gpu) for each in TRITON],
    ids=str,
    indirect=["target"],
)
@pytest.mark.parametrize("mask", ["cells", "crowded", None])
def test_many_keys(target, keys, mask):
    inputs = make_inputs(target.device, batch=1, keys=keys, channels=8, mask=mask)
    inputs["value"].detach().add_(1)  # rounding errors then add up, and do not cancel
    check(inputs)


@pytest.mark.parametrize(
    "target",
    CPU
    + OLDER_CPUS
    + [pytest.param(each, marks=() if HAS_GPU else pytest.mark.slow) for each in TRITON],
    ids=str,
    indirect=True,
)
@given(data=st.data())
def test_any_shape(target, data):
    wide = target.backend == "native"  # the interpreter is slow
    sizes = {"batch": 3, "heads": 2, "queries": 9, "keys": 20, "head_dim": 20, "channels": 5}
    sizes |= {"queries": 70, "keys": 40, "channels": 70} if wide else {"batch": 2}
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    inputs = make_inputs(
        target.device,
        **{name: data.draw(st.integers(1, most), label=name) for name, most in sizes.items()},
        mask=data.draw(st.sampled_from(MASKS)),
        shared=data.draw(st.sets(st.sampled_from(["query", "key"]))),
    )
    check(
        inputs,
        dropout_p=data.draw(st.sampled_from([0, 0.25])),
        empty=data.draw(st.sampled_from(["zero", "mean"])),
    )


@pytest.mark.parametrize("empty", ["zero", "mean"])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_reference_has_two_derivatives(empty, dropout_p):
    inputs = make_inputs(dtype=torch.float64, queries=2, keys=4, head_dim=2, channels=3)
    *leaves, mask = inputs.values()
    mask[0, :, 0] = False

    def attend(*leaves):
        torch.manual_seed(0)
        return fk.reference.mtand_attention(*leaves, mask, dropout_p=dropout_p, empty=empty)

    assert torch.autograd.gradcheck(attend, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)


def test_reference_is_ordinary_attention_for_each_channel():
    query, key, value, mask = make_inputs(dtype=torch.float64, heads=2, shared=()).values()
    out = fk.reference.mtand_attention(query, key, value, mask)
    for b, c in mask.any(1).nonzero():
        seen = mask[b, :, c]
        expected = torch.nn.functional.scaled_dot_product_attention(
            query[b], key[b][:, seen], value[b, seen, c].expand(2, -1)[..., None]
        )
        torch.testing.assert_close(out[b, :, :, c], expected[..., 0].T)
