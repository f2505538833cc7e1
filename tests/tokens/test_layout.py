"""Stacking the modalities' tokens, and pooling them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusemoe_kernels as fk
from fusemoe_kernels.ops.tokens.functions import pool_tokens, stack_tokens
from tests.contract.subjects import MODEL, assert_close, assert_same_bits, step
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, on_targets

pytestmark = on_targets(CPU + OLDER_CPUS)
SIZES = st.tuples(st.integers(1, 80), st.integers(0, 40), st.integers(1, 70))


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


@given(sizes=SIZES, keys=st.integers(0, 5))
def test_stacking(target, dtype, sizes, keys):
    torch.manual_seed(0)
    length, batch, width = sizes
    masks = [torch.rand(batch, 2, keys).mT < 0.1, torch.rand(batch) < 0.7]
    assert_matches_reference(
        lambda timed, static, embeddings: stack_tokens([timed, static], masks, embeddings, length),
        timed=leaf(length, batch, width, dtype=dtype).transpose(0, 1),
        static=leaf(batch, 1, width, dtype=dtype),
        embeddings=leaf(2, width),
    )


def test_a_missing_encoding_may_hold_nan(target):
    encoding, embeddings = torch.full((2, 3, 4), torch.nan, requires_grad=True), leaf(1, 4)
    x = stack_tokens([encoding], [torch.zeros(2, 5, dtype=torch.bool)], embeddings, 3)
    x.sum().backward()
    assert torch.equal(x, embeddings.expand(1, 3, 2, 4))
    assert not encoding.grad.any() and embeddings.grad.eq(6).all()
    with pytest.raises(ValueError, match=r"same shape, got \[2, 3, 4\] and \[2, 5, 4\]"):
        stack_tokens([encoding], [torch.zeros(2, 5, dtype=torch.bool)], embeddings, 5)


@given(sizes=SIZES, kinds=st.lists(st.sampled_from(["mean", "last"]), min_size=1, max_size=3))
def test_pooling(target, dtype, sizes, kinds):
    torch.manual_seed(0)
    assert_matches_reference(pool_tokens, x=leaf(3, *sizes, dtype=dtype), kinds=kinds)


@pytest.mark.parametrize("modality_dropout", [0, 0.5])
def test_a_model_calls_its_missing_modalities_if_they_have_hooks(target, modality_dropout):
    (model, arguments), calls = MODEL.make(), []
    model.missing.dropout, model.missing.penalty = modality_dropout, 0.1
    expected = step(model, arguments)
    assert_same_bits(step(model, arguments), expected)
    model.missing.register_forward_hook(lambda *_: calls.append(1))
    assert_close(step(model, arguments), expected)
    assert calls == [1]
    with fk.use_backend("reference"):
        assert_close(step(model, arguments), expected)
