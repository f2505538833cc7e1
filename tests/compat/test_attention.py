import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fixtures.originals import fusemoe as original_fusemoe
from fusemoe_kernels.compat import fusemoe, mtan
from tests.compat.cases import arguments, assert_close, make, moved, original, seeded_call


@given(
    sizes=st.tuples(*[st.integers(1, 5)] * 6),
    mask_shape=st.sampled_from([None, "B Lk C", "B Lk 1", "B Lk", "1 Lk C", "1 Lk"]),
    shared=st.tuples(st.booleans(), st.booleans()),
)
def test_equals_the_original(sizes, mask_shape, shared):
    torch.manual_seed(0)
    batch, queries, keys, channels, heads, head_dim = sizes
    settings = channels, 3, heads * head_dim, heads
    old, new = original_fusemoe.multiTimeAttention(*settings), fusemoe.multiTimeAttention(*settings)
    new.load_state_dict(old.state_dict())
    query = torch.randn(1 if shared[0] else batch, queries, heads * head_dim)
    key = torch.randn(1 if shared[1] else batch, keys, heads * head_dim)
    size = {"B": batch, "Lk": keys, "C": channels, "1": 1}
    mask = mask_shape and torch.randint(2, [size[axis] for axis in mask_shape.split()])
    args = query, key, torch.randn(batch, keys, channels), mask
    assert_close(new.eval()(*args), old.eval()(*args))


def test_a_float16_mask_does_not_overflow():
    layer, args = make("mtan"), arguments("mtan")
    expected = layer(*args)
    assert_close(layer.half()(*moved(args, torch.float16)), expected, 2e-3)
    with pytest.raises(RuntimeError, match="overflow"):
        original("mtan").half()(*moved(args, torch.float16))


@pytest.mark.parametrize("dropout", [None, nn.Tanh()])
def test_nan_under_the_mask_and_in_padded_keys_changes_nothing(dropout):
    layer = make("mtan")
    query, key, value, mask, _ = arguments("mtan")
    mask[:, 0], mask[:, -2:] = 1, 0

    def results(key, value):
        output = layer(query, key, value, mask, dropout)
        return output, torch.autograd.grad(output.square().sum(), list(layer.parameters()))

    padded = key.clone()
    padded[:, -2:] = torch.nan
    assert_close(results(padded, value.masked_fill(mask == 0, torch.nan)), results(key, value), 0)


def test_fusemoe_drops_a_tenth_by_default_in_training_only():
    layer, args = make("attention"), arguments("attention")[:4]
    clean = layer(*args, None)
    assert_close(seeded_call(layer, args), seeded_call(layer, (*args, 0.1)), 0)
    assert not torch.allclose(layer(*args), clean)
    assert_close(layer.eval()(*args), clean, 0)


def test_mtan_follows_its_dropout_modules_rate_and_mode():
    layer, twin, args = make("mtan").eval(), make("attention"), arguments("mtan")[:4]
    twin.load_state_dict(layer.state_dict())
    dropout = nn.Dropout(0.4)
    assert_close(seeded_call(layer, (*args, dropout)), seeded_call(twin, (*args, 0.4)), 0)
    assert_close(layer.train()(*args, dropout.eval()), layer(*args), 0)


def test_mtan_gives_another_module_the_weights_that_the_original_does():
    old, layer, args = original("mtan"), make("mtan"), arguments("mtan")[:4]
    args[2].mul_(args[3])  # this module gives masked cells a weight too
    args[3][0, :, 1] = 0
    layer.load_state_dict(old.state_dict())
    args = (*args, nn.AlphaDropout(0.3))
    assert_close(seeded_call(layer, args), seeded_call(old, args))


def test_values_of_another_dtype_are_promoted():
    layer = make("mtan")
    query, key, value, mask, _ = arguments("mtan")
    assert_close(layer(query, key, value.long(), mask), layer(query, key, value.trunc(), mask), 0)


@pytest.mark.parametrize(
    "position, bad, error, message",
    [
        (0, torch.zeros(1, 4, 7), ValueError, "query and the layer .* embed_time, got 7 and 8"),
        (1, torch.zeros(2, 9, 8), ValueError, "key and value .* batch size, got 2 and 6"),
        (1, torch.zeros(6, 5, 8), ValueError, "number of keys, got 5 and 9"),
        (2, torch.zeros(6, 9, 4), ValueError, "value and the layer .* channels, got 4 and 3"),
        (3, torch.zeros(6, 9, 2), ValueError, r"mask must .*\[6, 9, 3\].* got \[6, 9, 2\]"),
        (3, [1], TypeError, "mask must be a tensor"),
        (4, 0.1, TypeError, "dropout must be a module or None, got 0.1"),
    ],
)
def test_bad_arguments(position, bad, error, message):
    args = list(arguments("mtan"))
    args[position] = bad
    with pytest.raises(error, match=message):
        make("mtan")(*args)


def test_bad_settings():
    with pytest.raises(ValueError, match="num_heads must divide embed_time, got 3 and 16"):
        mtan.multiTimeAttention(4, num_heads=3)
    with pytest.raises(ValueError, match="dropout must be"):
        fusemoe.multiTimeAttention(3, 5, 8, 2)(*arguments("attention")[:4], 1.5)
