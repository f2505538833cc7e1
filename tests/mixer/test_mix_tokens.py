"""The fused token mixer against float64, and the block that uses it against its own parts."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils import prune

import fusemoe_kernels as fk
from fusemoe_kernels.ops.mixer.functions import mix_tokens
from tests.contract.subjects import assert_close, assert_same_bits, step
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, on_targets

pytestmark = on_targets(CPU + OLDER_CPUS)


def make_inputs(modalities=3, times=5, batch=7, width=21, cross=True, dtype=torch.float32):
    groups = 1 if cross else modalities
    tokens = modalities * times // groups
    inputs = {
        "x": torch.randn(modalities, times, batch, width),
        "weight": torch.randn(groups, tokens, tokens) / tokens**0.5,
        **{
            name: torch.randn(width)
            for name in ("before_scale", "before_shift", "after_scale", "after_shift")
        },
    }
    return {name: x.to(dtype).requires_grad_() for name, x in inputs.items()}


@pytest.mark.parametrize("dropout_p", [0, 0.3, 1])
def test_each_dtype(target, dtype, dropout_p):
    assert_matches_reference(mix_tokens, **make_inputs(dtype=dtype), dropout_p=dropout_p)


@given(
    sizes=st.tuples(st.integers(1, 4), st.integers(1, 40), st.integers(0, 70), st.integers(3, 140)),
    cross=st.booleans(),
    dropout_p=st.sampled_from([0, 0.2]),
)
def test_any_size(target, sizes, cross, dropout_p):
    torch.manual_seed(0)
    assert_matches_reference(mix_tokens, **make_inputs(*sizes, cross), dropout_p=dropout_p)


def test_float32_parameters_beside_16_bit_tokens_of_any_strides(target):
    inputs = make_inputs()
    inputs["x"] = inputs["x"].bfloat16().mT.contiguous().mT
    assert_matches_reference(mix_tokens, **inputs)


def test_a_bad_sample_stays_alone(target):
    inputs = make_inputs()
    expected = mix_tokens(**inputs)
    inputs["x"].detach()[:, :, 0] = torch.nan
    assert_same_bits([x[:, :, 1:] for x in mix_tokens(**inputs)], [x[:, :, 1:] for x in expected])


def test_the_bits_do_not_depend_on_the_threads(target, set_threads):
    inputs, results = make_inputs(batch=150), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(step(torch.nn.Identity(), tuple(inputs.values()), mix_tokens))
    assert_same_bits(results[0], results[1])


def make_block(mixer):
    model = fk.nn.FuseMoE({"a": 2, "b": 3}, 1, width=12, num_queries=4, depth=1, mixer=mixer)
    for norm in (model.blocks[0].mixer_norm, model.blocks[0].moe_norm):
        torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    return model.blocks[0], (torch.randn(2, 4, 5, 12, requires_grad=True),)


@pytest.mark.parametrize("mixer", ["cross", "time"])
def test_a_block_equals_its_parts_and_calls_those_with_hooks(target, launches, mixer):
    block, arguments = make_block(mixer)
    hooked, calls = copy.deepcopy(block), []
    hooked.moe_norm.register_forward_hook(lambda *_: calls.append(1))
    expected = step(hooked, arguments)
    assert calls and ("mix", "native") not in launches
    assert_close(step(block, arguments), expected)
    assert ("mix_backward", "native") in launches


def test_a_pruned_mixer_follows_its_weights(target):
    block, (x,) = make_block("cross")
    block(x)  # on the kernels, which the block must leave once it is pruned
    prune.l1_unstructured(block.mixer, "weight", 0.5)
    before = block(x)[0]
    block.mixer.weight_orig.detach().mul_(2)
    assert not torch.allclose(block(x)[0], before)


def test_a_weight_of_another_size_is_refused(target):
    inputs = make_inputs()
    mix_tokens(**inputs)
    with pytest.raises(ValueError, match="weight and x must have the same number of tokens"):
        mix_tokens(**inputs | {"x": inputs["x"][:, 1:]})
