"""The CPU kernels share out samples, heads and queries, or else the keys of one long sample."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.attention.cases import MASKS, assert_same_bits, check, make_inputs, results
from tests.support.targets import CPU, OLDER_CPUS, on_targets

pytestmark = on_targets(CPU + OLDER_CPUS)


def assert_the_threads_change_no_bit(set_threads, inputs, **options):
    set_threads(1)
    expected = results(inputs, **options)
    for threads in (2, 5):
        set_threads(threads)
        assert_same_bits(results(inputs, **options), expected)


def long_sample(dtype=torch.float32, **options):
    """Enough work for several threads, in one tile of queries under any instruction set."""
    sizes = dict(batch=1, queries=16, keys=4200, head_dim=100, channels=17)
    return make_inputs(dtype=dtype, **sizes | options)


@pytest.mark.parametrize("batch", [1, 40])
def test_short_samples(target, set_threads, batch):
    inputs = make_inputs(
        batch=batch, heads=2, queries=100, keys=50, head_dim=32, shared=("query", "key")
    )
    assert_the_threads_change_no_bit(set_threads, inputs, dropout_p=0.1)


@pytest.mark.parametrize(
    ("mask", "options"),
    [("cells", {"empty": "mean", "dropout_p": 0.2}), ("crowded", {}), ("steps", {})],
    ids=str,
)
def test_a_long_sample_in_each_form(target, set_threads, mask, options):
    inputs = long_sample(mask=mask)
    if options:
        inputs["mask"][..., :2] = False
        inputs["mask"][:, 3000, 0] = True
    assert_the_threads_change_no_bit(set_threads, inputs, **options)
    check(inputs, **options)


def test_a_channel_that_needs_its_own_peak(target, set_threads):
    inputs = long_sample(channels=3)
    inputs["mask"][:, :4000, 0] = inputs["mask"][:, 4000:, 1:] = False
    inputs["query"].detach()[..., 0] = 10
    inputs["key"].detach()[:, :, 4000:, 0] = -45
    assert_the_threads_change_no_bit(set_threads, inputs)
    check(inputs)


@given(
    sizes=st.fixed_dictionaries(
        {
            "batch": st.integers(1, 2),
            "queries": st.integers(1, 70),
            "keys": st.integers(2100, 4200),
            "channels": st.sampled_from([1, 5, 16, 33]),
            "mask": st.sampled_from(MASKS),
            "shared": st.sampled_from([(), ("query",), ("key",)]),
            "grads": st.sampled_from([("query",), ("key",), ("query", "key", "value")]),
            "dtype": st.sampled_from([torch.float32, torch.bfloat16]),
        }
    ),
    live=st.sampled_from([4200, 700, 3, 0]),
    dropout_p=st.sampled_from([0, 0.2]),
)
def test_any_long_sample(target, set_threads, sizes, live, dropout_p):
    torch.manual_seed(0)
    inputs = long_sample(**sizes)
    if inputs["mask"] is not None:
        inputs["mask"][:, live:] = False
    assert_the_threads_change_no_bit(set_threads, inputs, dropout_p=dropout_p)
