"""MultiTimeAttention."""

import copy

import pytest
import torch

from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from fusemoe_kernels.nn.attention import MultiTimeAttention
from tests.attention.cases import make_inputs
from tests.support.targets import CPU, TRITON, on_targets

SMALL = dict(embed_time=8, num_heads=2, num_queries=4)
# A CPU runs the layer as one kernel, unless it has many heads and queries.
ONE_HEAD, FEW_QUERIES, MANY_QUERIES = SMALL | {"num_heads": 1}, SMALL, SMALL | {"num_queries": 49}


def make_series(device="cpu", **sizes):
    *_, values, mask = make_inputs(device, channels=3, **sizes).values()
    return values, torch.rand(values.shape[:2], device=device), mask


def make_layer(device="cpu", **options):
    layer = MultiTimeAttention(3, 6, **(SMALL | options), device=device)
    with torch.no_grad():  # as after training; at the start attention is almost even
        layer.frequencies *= 5
        layer.key_weight *= 4
    return layer


def by_hand(layer, values, times, mask, query_times):
    """The paper's formulas, with one stored softmax for each channel."""

    def embed(t):
        angles = t[..., None] * layer.frequencies + layer.phases
        return torch.cat([angles[..., :1], angles[..., 1:].sin()], -1)

    query = layer.query_proj(embed(query_times)).unflatten(-1, (layer.num_heads, -1))
    key = (embed(times) @ layer.key_weight.T).unflatten(-1, (layer.num_heads, -1))
    scores = torch.einsum("bqhd,bkhd->bqhk", query, key) / query.shape[-1] ** 0.5
    weights = torch.where(mask[:, None, None], scores[..., None], -1e9).softmax(3)
    out = layer.output_proj((weights * (values * mask)[:, None, None]).sum(3).flatten(2))
    count = mask.sum(1, keepdim=True).double()
    return out + layer.count_proj(torch.cat([count.sign(), count.log1p()], 2))


@on_targets(CPU + TRITON)
@pytest.mark.parametrize(
    "options", [ONE_HEAD, FEW_QUERIES, MANY_QUERIES], ids=["one", "few", "many"]
)
@pytest.mark.parametrize("queries", [None, (5,), (2, 5)], ids=str)
def test_output_and_gradients(target, options, queries):
    layer = make_layer(target.device, **options, counts=True)
    values, times, mask = make_series(target.device)
    query_times = queries and torch.rand(queries, device=target.device)
    out = layer(values, times, mask, query_times)

    exact = copy.deepcopy(layer).double()
    grid = torch.linspace(0, 1, layer.num_queries) if queries is None else query_times
    grid = grid.to(target.device, torch.float64).expand(2, -1)
    expected = by_hand(exact, values.double(), times.double(), mask, grid)
    grad = torch.randn_like(out)
    found = torch.autograd.grad(out, [values, *layer.parameters()], grad)
    wanted = torch.autograd.grad(expected, [values, *exact.parameters()], grad.double())
    for one, other in zip((out, *found), (expected, *wanted), strict=True):
        assert relative_error(one, other) < TOLERANCES[torch.float32]


@on_targets(CPU)
def test_times_get_gradients_when_they_ask(target):
    layer, (values, times, mask) = make_layer(counts=True), make_series()
    leaves = [times.requires_grad_(), torch.rand(2, 5, requires_grad=True)]
    found = torch.autograd.grad(layer(values, leaves[0], mask, leaves[1]).sum(), leaves)
    exact = by_hand(layer.double(), values, leaves[0].double(), mask, leaves[1].double())
    torch.testing.assert_close(found, torch.autograd.grad(exact.sum(), leaves))


@on_targets(CPU + TRITON)
@pytest.mark.parametrize("options", [FEW_QUERIES, MANY_QUERIES], ids=["few", "many"])
def test_padding_may_hold_nan(target, options):
    layer = make_layer(target.device, **options, counts=True)
    values, times, mask = make_series(target.device)

    def run(values, times):
        out = layer(values, times, mask)
        return out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    dirty = values.masked_fill(~mask, torch.nan), times.masked_fill(~mask.any(2), torch.nan)
    torch.testing.assert_close(run(*dirty), run(values, times), atol=0, rtol=0)


def test_a_sample_depends_on_neither_its_batch_nor_its_padding():
    layer, (values, times, mask) = make_layer(counts=True), make_series()
    alone = layer(values[1:, :5], times[1:, :5], mask[1:, :5])
    torch.testing.assert_close(alone, layer(values, times, mask)[1:])


@on_targets(CPU + TRITON)
@pytest.mark.parametrize("options", [FEW_QUERIES, MANY_QUERIES], ids=["few", "many"])
@pytest.mark.parametrize("empty", ["batch", "keys"])
def test_nothing_to_attend_to(target, options, empty):
    layer = make_layer(target.device, **options, counts=True)
    values, times, mask = make_series(target.device, **{empty: 0})
    out = layer(values, times, mask)
    assert torch.equal(out, layer.output_proj.bias.expand(len(values), layer.num_queries, 6))
    out.sum().backward()
    for name, parameter in layer.named_parameters():
        assert name == "output_proj.bias" or not parameter.grad.any()


def test_counts_tell_a_missing_channel_from_a_typical_one():
    values, times, mask = torch.zeros(2, 4, 3), torch.rand(2, 4), torch.ones(2, 4, 3)
    mask[1, :, 0] = 0
    torch.testing.assert_close(*make_layer()(values, times, mask))
    assert not torch.allclose(*make_layer(counts=True)(values, times, mask))


@pytest.mark.parametrize("time_dtype", [torch.int64, torch.float64])
def test_timestamps_keep_their_digits(time_dtype):
    values, _, mask = make_series()
    start, seconds, asked = 1_700_000_000, torch.randint(100, (2, 9)), torch.tensor([0, 37])
    plain, stamped = make_layer(), make_layer(time_range=(start, start + 100))
    stamped.load_state_dict(plain.state_dict())
    found = stamped(values, (start + seconds).to(time_dtype), mask, (start + asked).to(time_dtype))
    torch.testing.assert_close(found, plain(values, seconds / 100, mask, asked / 100))


@on_targets(CPU + TRITON)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_times_in_float32(target, dtype):
    layer = make_layer(target.device, time_range=(100_000, 100_048), counts=True)
    values, times, mask = make_series(target.device)
    with torch.autocast(target.device, dtype):
        out = layer(values, 100_000 + 48 * times, mask)
    out.float().sum().backward()
    assert out.dtype == dtype
    assert relative_error(out, layer(values, 100_000 + 48 * times, mask)) < TOLERANCES[dtype]
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_layer_of_another_dtype(dtype):
    layer, (values, times, mask) = make_layer(dtype=dtype, counts=True), make_series()
    out = layer(values.to(dtype), times, mask)
    out.sum().backward()
    assert out.dtype == layer.frequencies.grad.dtype == dtype
    assert relative_error(out, layer.float()(values, times, mask)) < TOLERANCES[torch.bfloat16]


def test_dropout_stops_in_eval():
    layer, series = make_layer(dropout=0.5), make_series()
    assert not torch.equal(layer(*series), layer(*series))
    assert torch.equal(layer.eval()(*series), layer(*series))


def test_attention_weights_are_those_that_the_layer_uses():
    layer, (values, times, mask) = make_layer(), make_series()
    mask[0, :, 1] = False
    weights = torch.stack([layer.attention_weights(times, mask, c) for c in range(3)], -1)
    assert weights.shape == (2, 2, 4, 9, 3) and not weights[0, ..., 1].any()
    attended = torch.einsum("bhqkc,bkc->bqhc", weights, values)
    torch.testing.assert_close(layer.output_proj(attended.flatten(2)), layer(values, times, mask))


def test_made_on_the_meta_device():
    layer = MultiTimeAttention(3, 6, counts=True, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert layer(*make_series()).isfinite().all()
    assert "3, 6, embed_time=64, num_heads=8" in repr(layer)


@on_targets(CPU)
@pytest.mark.parametrize("options", [FEW_QUERIES, MANY_QUERIES], ids=["few", "many"])
def test_one_graph_serves_all_sizes(target, options):
    torch._dynamo.reset()
    layer = make_layer(**options, counts=True, dropout=0.2)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, keys in [(2, 7), (5, 19)]:
            series, found = make_series(batch=batch, keys=keys), []
            for function in (compiled, layer):
                torch.manual_seed(0)
                out = function(*series)
                found.append((out, torch.autograd.grad(out.sum(), list(layer.parameters()))))
            torch.testing.assert_close(*found)
