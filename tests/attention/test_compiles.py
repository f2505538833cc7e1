"""The Triton kernels, compiled for GPUs that need not be there."""

import collections

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.nn.attention import MultiTimeAttention
from tests.attention.cases import make_inputs, results
from tests.support.offline import CARDS, assert_fits_shared_memory, compile_offline

pytest.importorskip("triton")

KERNELS = {f"{way}_{step}_kernel" for way in ("tensor", "cell") for step in ("forward", "backward")}


def widest_tiles():
    results(make_inputs(head_dim=128, channels=128, queries=8))


def other_paths():
    """Sizes of 1 become constants, unless a kernel rules that out."""
    ones = dict(batch=1, queries=1, keys=1, channels=1)
    results(make_inputs(dtype=torch.float16, mask="steps", **ones), empty="mean", dropout_p=0.1)


def one_long_series():
    fk.mtand_attention(**make_inputs(dtype=torch.bfloat16, batch=1, keys=1024))


def the_layer(lengths=(9,)):
    layer = MultiTimeAttention(5, 4, embed_time=16, num_heads=1, counts=True, dtype=torch.bfloat16)
    for i, keys in enumerate(lengths):
        values = torch.ones(1 + i % 17, keys, 5, dtype=torch.bfloat16)
        layer(values, values[..., 0], values).sum().backward()


def every_kind_of_tile():
    widths = [(16, 64), (32, 64), (64, 64), (64, 128), (128, 32), (128, 128), (300, 300)]
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for head_dim, channels in widths:
            inputs = make_inputs(
                dtype=dtype, head_dim=head_dim, channels=channels, queries=32, keys=600
            )
            results(inputs)
            results(inputs, dropout_p=0.1)


def fifty_lengths():
    the_layer(torch.linspace(1, 215, 50).int().tolist())


def test_the_widest_tiles_fit_the_smallest_card():
    launches = compile_offline(widest_tiles, [86], "shared memory")
    assert {launch.kernel for launch in launches} >= KERNELS
    assert_fits_shared_memory(launches)


def test_the_other_paths_compile():
    assert_fits_shared_memory(compile_offline(other_paths, [80]))


def test_one_long_series_is_shared_among_programs():
    launches = compile_offline(one_long_series, [80], "shared memory")
    assert {launch.kernel for launch in launches} >= {"tensor_merge_kernel", "cell_merge_kernel"}
    assert_fits_shared_memory(launches)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", CARDS)
def test_every_kind_of_tile_fits(architecture):
    assert_fits_shared_memory(compile_offline(every_kind_of_tile, [architecture], "shared memory"))


def test_new_lengths_and_batch_sizes_cause_few_compiles():
    variants = collections.defaultdict(set)
    for launch in compile_offline(fifty_lengths, [80], "variants"):
        variants[launch.kernel].add(launch.variant)
    assert {"pack_kernel", "embed_kernel", *KERNELS} <= variants.keys()
    assert max(map(len, variants.values())) <= 2
