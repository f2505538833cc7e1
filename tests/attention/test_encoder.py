"""MultiTimeAttention as one operation on a CPU, against the same layer made of its parts."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from fusemoe_kernels.nn.attention import MultiTimeAttention
from tests.attention.cases import MASKS, make_inputs
from tests.attention.test_layer import make_layer, make_series
from tests.contract.subjects import assert_close, step
from tests.support.compare import assert_matches_reference
from tests.support.targets import CPU, OLDER_CPUS, on_targets


def check_layer(layer, values, mask):
    def call(values, times, **weights):
        return torch.func.functional_call(layer, weights, (values, times, mask))

    with torch.no_grad():  # as after training
        layer.frequencies *= 5
        layer.key_weight *= 4
    times = torch.rand(values.shape[:2])
    assert_matches_reference(call, values=values, times=times, **dict(layer.named_parameters()))


@on_targets(CPU + OLDER_CPUS)
@pytest.mark.parametrize(("heads", "dropout"), [(3, 0), (1, 0.3)])
def test_each_dtype(target, launches, dtype, heads, dropout):
    options = dict(embed_time=24, num_heads=heads, num_queries=11, counts=True, dropout=dropout)
    *_, values, mask = make_inputs(dtype=dtype, batch=5, keys=30, channels=19).values()
    check_layer(MultiTimeAttention(19, 21, **options, dtype=dtype), values, mask)
    assert {name for name, _ in launches} == {"encode", "encode_backward"}


@on_targets(CPU)
def test_several_heads_drop_the_weights_that_the_reference_drops(target):
    layer, (values, _, mask) = make_layer(dropout=0.3), make_series()
    check_layer(layer, values, mask)


@on_targets(CPU)
@given(
    series=st.tuples(st.integers(0, 40), st.sampled_from([0, 9, 70]), st.integers(1, 40)),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 4), st.integers(4, 20), st.integers(1, 24)),
    mask=st.sampled_from(MASKS),
    counts=st.booleans(),
)
# One diffuse query, whose score gradients must add up to 0 for the phases to keep their digits.
@example(series=(1, 70, 3), sizes=(1, 1, 4, 1), mask="cells", counts=False)
def test_any_size(target, series, sizes, mask, counts):
    torch.manual_seed(0)
    (batch, keys, channels), (width, heads, head_dim, queries) = series, sizes
    options = dict(embed_time=heads * head_dim, num_heads=heads, num_queries=queries, counts=counts)
    *_, values, mask = make_inputs(batch=batch, keys=keys, channels=channels, mask=mask).values()
    check_layer(MultiTimeAttention(channels, width, **options), values.mT.contiguous().mT, mask)


@on_targets(CPU)
@pytest.mark.parametrize("name", ["query_proj", "output_proj", "count_proj"])
def test_a_projection_that_was_altered_is_called(target, name):
    layer, series = make_layer(counts=True), make_series()
    plain = step(layer, series)
    with getattr(layer, name).register_forward_hook(lambda _, inputs, output: 2 * output):
        doubled = step(layer, series)
    assert not torch.allclose(doubled[0], plain[0])

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class DoubledWeight(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return 2 * result if function is nn.functional.linear else result

    projection = getattr(layer, name)
    for owner, altered in [(projection, Doubled), (projection.weight, DoubledWeight)]:
        stock, owner.__class__ = type(owner), altered
        assert_close(step(layer, series), doubled)
        owner.__class__ = stock
    projection.forward = lambda x: 2 * nn.Linear.forward(projection, x)
    assert_close(step(layer, series), doubled)


@on_targets(CPU)
def test_a_compiled_layer_is_fused_too(target, launches):
    layer, series = make_layer(counts=True), make_series()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(step(layer, series, compiled), step(layer, series))
    assert {name for name, _ in launches} == {"encode", "encode_backward"}


@on_targets(CPU)
def test_other_linear_layers_may_take_the_place_of_the_projections(target):
    layer, (values, _, mask) = make_layer(), make_series()
    layer.query_proj, layer.output_proj = nn.Linear(8, 8, False), nn.Linear(6, 17, False)
    check_layer(layer, values, mask)
    layer.output_proj = nn.Linear(7, 6)
    with pytest.raises(ValueError, match=r"output_weight .* got \[6, 7\] and \[6, 6\]"):
        layer(*make_series())
