"""Times expert parallelism's chunks on two CPU processes, over gloo and a slowed link.

python -m benchmarks.overlap
"""

import os
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor

import fusemoe_kernels as fk
from fixtures.slow_link import slow_link

RANKS, TOKENS, WIDTH, HIDDEN, EXPERTS = 2, 4096, 256, 1024, 16
CHUNKS = 1, 2, 4, 8
REPEATS = 7


def time_step(layer: torch.nn.Module, x: Tensor) -> tuple[float, float]:
    """The milliseconds of the forward and the backward pass."""
    dist.barrier()
    start = time.perf_counter()
    y, _ = layer(x)
    middle = time.perf_counter()
    y.backward(x.detach())
    return 1e3 * (middle - start), 1e3 * (time.perf_counter() - middle)


def run(rank: int, store: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    x = torch.randn(TOKENS, WIDTH, requires_grad=True)
    layers = [
        fk.distributed.expert_parallel(fk.nn.MoE(WIDTH, HIDDEN, EXPERTS), chunks=chunks)
        for chunks in CHUNKS
    ]
    for layer in layers[1:]:
        layer.load_state_dict(layers[0].state_dict())
    for speed in (float("inf"), 200e6):
        with slow_link(speed):
            rounds = [[time_step(layer, x) for layer in layers] for _ in range(REPEATS)]
        for chunks, times in zip(CHUNKS, zip(*rounds, strict=True), strict=True):
            forward, backward = map(statistics.median, zip(*times, strict=True))
            if rank == 0:
                print(f"{speed / 1e6:.0f} MB/s, {chunks=}: {forward:.0f} + {backward:.0f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (f"{folder}/store",), RANKS)
