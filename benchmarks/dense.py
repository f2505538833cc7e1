"""Times `nn.MoE` beside dense feed-forward layers of the same arithmetic, and of the same size.

python -m benchmarks.dense
"""

import torch
from torch import nn

import fusemoe_kernels as fk
from benchmarks import machine, results
from benchmarks.case import Contender
from benchmarks.measure import Runner

WIDTH, HIDDEN, TOP_K = 128, 256, 2
TOKENS, EXPERTS = (8, 128, 8192), (8, 64)
TURNS = 7


def dense(hidden):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


def milliseconds(layers, tokens):
    """Of each layer's forward and backward pass, timed in turns."""
    x = torch.randn(tokens, WIDTH, device=machine.DEVICE, requires_grad=True)

    def runner(name, layer):
        layer.to(machine.DEVICE)
        contender = Contender(name, lambda: layer(x), [x, *layer.parameters()])
        return Runner(contender, backward=True, accumulate=False, device=machine.DEVICE)

    runners = {name: runner(name, layer) for name, layer in layers.items()}
    for each in runners.values():
        each.warm_up()
    for _ in range(TURNS):
        for each in runners.values():
            for _ in range(each.calls_per_turn):
                each.sample()
    return {name: f"{1000 * each.seconds:.3g}" for name, each in runners.items()}


if __name__ == "__main__":
    layers = {f"MoE, {n} experts": fk.nn.MoE(WIDTH, HIDDEN, n, TOP_K) for n in EXPERTS}
    layers |= {f"dense, as large as {n}": dense(n * HIDDEN) for n in (TOP_K, EXPERTS[0])}
    print(results.markdown([{"tokens": f"{n:,}"} | milliseconds(layers, n) for n in TOKENS]))
