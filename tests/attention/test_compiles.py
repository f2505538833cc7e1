"""The Triton kernels, compiled for GPUs that need not be there."""

import collections

import pytest
import torch

from fusemoe_kernels.nn.attention import MultiTimeAttention
from tests.attention.cases import make_inputs, results
from tests.support.offline import CARDS, assert_fits_shared_memory, compile_offline

pytest.importorskip("triton")

WIDEST = dict(head_dim=128, channels=128)
KERNELS = {f"{name}_kernel" for name in ("forward", "query_grad", "key_grad", "value_grad")}


def widest_tiles():
    for dtype in (torch.bfloat16, torch.float32):
        results(make_inputs(dtype=dtype, **WIDEST))


def other_paths():
    """Sizes of 1 become constants, unless a kernel rules that out."""
    results(
        make_inputs(dtype=torch.float16, mask="steps", batch=1, queries=1, keys=1), empty="mean"
    )
    results(make_inputs(dtype=torch.bfloat16), dropout_p=0.1, empty="mean")
    results(make_inputs(channels=64, grads=("query", "key")))  # float32's tiles for small heads


def the_layer(lengths=(9,)):
    layer = MultiTimeAttention(5, 4, embed_time=16, num_heads=1, counts=True, dtype=torch.bfloat16)
    for i, keys in enumerate(lengths):
        values = torch.ones(1 + i % 17, keys, 5, dtype=torch.bfloat16)
        layer(values, values[..., 0], values).sum().backward()


def every_path_at_its_widest():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        results(make_inputs(dtype=dtype, head_dim=256, channels=300), empty="mean")
        results(make_inputs(dtype=dtype, mask=None, **WIDEST))
        results(make_inputs(dtype=dtype, **WIDEST), dropout_p=0.1)
    results(make_inputs(dtype=torch.float16, **WIDEST))
    widest_tiles()
    results(make_inputs(grads=("key",)))


def fifty_lengths():
    the_layer(torch.linspace(1, 215, 50).int().tolist())


@pytest.mark.parametrize(
    ("architectures", "until"), [([80, 86], "shared memory"), ([90], "machine code")], ids=str
)
def test_the_widest_tiles_fit(architectures, until):
    launches = compile_offline(widest_tiles, architectures, until)
    assert {launch.kernel for launch in launches} >= KERNELS
    assert_fits_shared_memory(launches)


@pytest.mark.parametrize(("scenario", "architecture"), [(other_paths, 90), (the_layer, 80)])
def test_the_other_paths_compile(scenario, architecture):
    assert_fits_shared_memory(compile_offline(scenario, [architecture]))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_every_path_fits(architecture):
    assert_fits_shared_memory(compile_offline(every_path_at_its_widest, [architecture]))


def test_new_lengths_and_batch_sizes_cause_few_compiles():
    variants = collections.defaultdict(set)
    for launch in compile_offline(fifty_lengths, [80], "variants"):
        variants[launch.kernel].add(launch.variant)
    assert {"pack_kernel", "embed_kernel", "key_grad_kernel"} <= variants.keys()
    assert max(map(len, variants.values())) <= 2
