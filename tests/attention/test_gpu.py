"""What only a GPU can show."""

import pytest
import torch

import fusemoe_kernels as fk
from tests.attention.cases import assert_same_bits, check, make_inputs, results
from tests.support.targets import TRITON, on_targets

pytestmark = [pytest.mark.gpu, on_targets(TRITON)]


@pytest.mark.parametrize("dropout_p", [0, 0.1])
@pytest.mark.parametrize(
    "sizes",
    [
        dict(batch=4, queries=128, keys=203, head_dim=128, channels=82),
        dict(batch=4, heads=8, queries=48, keys=256, channels=60),
        dict(batch=4, heads=8, queries=48, keys=5, channels=768, mask="steps"),
        dict(batch=2, heads=2, queries=70, keys=3000, channels=20),
        dict(batch=600, queries=8, keys=40, head_dim=256, channels=200),
    ],
    ids=str,
)
def test_real_sizes_are_right_and_repeat(target, dtype, sizes, dropout_p):
    inputs = make_inputs("cuda", dtype, **sizes)
    check(inputs, dropout_p=dropout_p)
    first = results(inputs, dropout_p=dropout_p)
    for _ in range(20):
        assert_same_bits(results(inputs, dropout_p=dropout_p), first)


def test_a_batch_past_the_grid_limit_equals_its_halves(target):
    inputs = make_inputs("cuda", batch=8200, heads=8, shared=())
    grad = torch.randn(8200, 5, 8, 11, device="cuda")
    halves = [
        results({name: x[half] for name, x in inputs.items()}, grad[half])
        for half in (slice(4100), slice(4100, None))
    ]
    expected = tuple(torch.cat(pair) for pair in zip(*halves, strict=True))
    torch.testing.assert_close(results(inputs, grad), expected)


def test_offsets_past_32_bits(target):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GB of GPU memory")
    last = make_inputs("cuda", torch.bfloat16, batch=1, keys=4096, channels=1024, mask=None)
    batch = {name: last[name].detach().repeat_interleave(513, 0) for name in ("key", "value")}
    whole = {"query": last["query"].detach()} | {n: x.requires_grad_() for n, x in batch.items()}
    grad = torch.randn(513, 5, 1, 1024, device="cuda", dtype=torch.bfloat16)
    out, _, key_grad, value_grad = results(last, grad[-1:])
    for found, expected in zip(results(whole, grad), (out, key_grad, value_grad), strict=True):
        torch.testing.assert_close(found[-1:], expected)


def test_a_graph_replays_on_new_data(target):
    inputs, other = (make_inputs("cuda", grads=()) for _ in range(2))
    other["key"] *= 100  # so that the replay needs the exact path, which the capture did not take
    fk.mtand_attention(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fk.mtand_attention(**inputs)
    for name in inputs:
        inputs[name].copy_(other[name])
    graph.replay()
    assert torch.equal(out, fk.mtand_attention(**other))
