"""Bad arguments, and autocast."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from fusemoe_kernels.nn.attention import MultiTimeAttention
from tests.attention.cases import make_inputs, results
from tests.support.targets import CPU, on_targets

ones = torch.ones


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (dict(query=[1.0]), TypeError, "query must be a tensor"),
        (dict(query=ones(1, 5, 8)), ValueError, r"query must have shape .* got \[1, 5, 8\]"),
        (dict(query=ones(3, 1, 5, 8)), ValueError, "query must have batch size 1 or .* 2, got 3"),
        (dict(key=ones(2, 3, 9, 8)), ValueError, "query and key .* heads, got 1 and 3"),
        (dict(key=ones(2, 1, 9, 7)), ValueError, "query and key .* dimension, got 8 and 7"),
        (dict(key=ones(2, 1, 4, 8)), ValueError, "key and value .* keys, got 4 and 9"),
        (dict(key=ones(2, 1, 9, 8).half()), TypeError, "key and value must have the same dtype"),
        (dict(value=ones(2, 9, 11).long()), TypeError, "value must have dtype"),
        (dict(mask=ones(2, 9, 4)), ValueError, r"mask must have shape .* got \[2, 9, 4\]"),
        (dict(mask=ones(1, 9)), ValueError, r"mask must have shape .* got \[1, 9\]"),
        (dict(mask=ones(9)), ValueError, "mask must have shape"),
        (dict(mask=ones(2, 9, 11, 1)), ValueError, "mask must have shape"),
        (dict(mask=ones(2, 9, device="meta")), ValueError, "mask and value .* device"),
        (dict(scale=float("nan")), ValueError, "scale must be finite"),
        (dict(dropout_p=1.5), ValueError, "dropout_p .* got 1.5"),
        (dict(empty="nan"), ValueError, "empty must be one of"),
        (dict(query=ones(1).expand(1, 1, 2**24 + 1, 8)), ValueError, "queries must be at most"),
        (dict(value=ones(1).expand(2, 9, 2**16 + 1), mask=None), ValueError, "channels must be at"),
    ],
)
def test_the_operation_refuses(bad, error, message):
    with pytest.raises(error, match=message):
        fk.mtand_attention(**(make_inputs() | bad))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (dict(channels=0), ValueError, "channels must be at least 1"),
        (dict(num_heads=5), ValueError, "num_heads must divide embed_time, got 5 and 64"),
        (dict(num_queries=2.0), TypeError, "num_queries must be an int"),
        (dict(time_range=48), TypeError, "time_range must be a pair"),
        (dict(time_range=(1, 1)), ValueError, "time_range must start before it ends"),
        (dict(dropout=-0.1), ValueError, "dropout must be"),
    ],
)
def test_the_layer_refuses_options(bad, error, message):
    with pytest.raises(error, match=message):
        MultiTimeAttention(**(dict(channels=3, out_features=4) | bad))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (dict(values=ones(2, 5, 4)), ValueError, "values and the layer .* channels, got 4 and 3"),
        (dict(values=ones(2, 5, 3).double()), TypeError, "values and the layer .* dtype"),
        (dict(times=ones(2, 5, 1)), ValueError, "times must have shape"),
        (dict(times=ones(2, 6)), ValueError, "times and values"),
        (dict(mask=ones(2, 5, 2)), ValueError, "mask must have shape"),
        (dict(query_times=ones(3, 7)), ValueError, r"query_times .* got \[3, 7\]"),
    ],
)
def test_the_layer_refuses_inputs(bad, error, message):
    with pytest.raises(error, match=message):
        MultiTimeAttention(3, 4)(**(dict(values=ones(2, 5, 3), times=ones(2, 5)) | bad))


def test_autocast(target):
    inputs = make_inputs(target.device)
    inputs["query"] = inputs["query"].detach().bfloat16().requires_grad_()  # as from a Linear
    with torch.autocast(target.device, torch.bfloat16):
        out = fk.mtand_attention(**inputs)
    out.float().square().sum().backward()
    assert (out.dtype, inputs["key"].grad.dtype) == (torch.bfloat16, torch.float32)
    exact = fk.reference.mtand_attention(**inputs | {"query": inputs["query"].float()})
    assert relative_error(out, exact) < TOLERANCES[torch.bfloat16]


@on_targets(CPU)
def test_dropout_is_drawn_for_each_weight_and_keeps_the_mean(target):
    query, key, value = ones(1, 4, 50, 1), ones(1, 4, 100, 1), ones(4, 100, 25)
    out = fk.mtand_attention(query, key, value, dropout_p=0.2)
    assert out.mean().item() == pytest.approx(1, abs=2e-3)
    for axis in range(4):  # a draw shared along an axis would have no variance there
        assert out.var(axis).mean().item() == pytest.approx(0.2 / 0.8 / 100, rel=0.05)


@on_targets(CPU)
def test_one_graph_serves_all_sizes(target):
    torch._dynamo.reset()
    compiled = torch.compile(fk.mtand_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [dict(batch=3, keys=7), dict(batch=4, keys=19)]:
            inputs = make_inputs(**sizes, heads=2)
            expected = results(inputs, dropout_p=0.1)
            found = results(inputs, attention=compiled, dropout_p=0.1)
            torch.testing.assert_close(found, expected)
