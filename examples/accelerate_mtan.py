"""Accelerate an mTAN-style classifier with one line, and compare time and memory.

    python examples/accelerate_mtan.py [--batch 16] [--steps 3] [--device cpu]

The model stands for your own code. Its attention is written as mTAN's is, and nothing in it knows
about fusemoe_kernels.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout
import fusemoe_kernels as fk
from fixtures.originals.mtan import multiTimeAttention

CHANNELS, STEPS, QUERIES = 41, 203, 128  # as in PhysioNet 2012


class Classifier(nn.Module):
    """Time embedding, attention onto a regular grid of times, and a perceptron."""

    def __init__(self, hidden=32, embed_time=128):
        super().__init__()
        self.time_features = nn.Linear(1, embed_time)
        self.att = multiTimeAttention(2 * CHANNELS, hidden, embed_time, num_heads=1)
        self.head = nn.Sequential(nn.Linear(QUERIES * hidden, 64), nn.ReLU(), nn.Linear(64, 2))

    def embed(self, times):
        features = self.time_features(times[..., None])
        return torch.cat([features[..., :1], features[..., 1:].sin()], -1)

    def forward(self, values, times, mask):
        query = self.embed(torch.linspace(0, 1, QUERIES, device=times.device)[None])
        value, mask = torch.cat([values, mask], 2), torch.cat([mask, mask], 2)
        return self.head(self.att(query, self.embed(times), value, mask).flatten(1))


def random_stays(batch, device):
    real = torch.arange(STEPS) < torch.randint(30, 120, (batch, 1))
    mask = ((torch.rand(batch, STEPS, CHANNELS) < 0.16) & real[..., None]).float()
    times = torch.rand(batch, STEPS).sort().values * real
    inputs = torch.randn(batch, STEPS, CHANNELS) * mask, times, mask
    return [x.to(device) for x in inputs], torch.randint(2, (batch,), device=device)


def measure(model, inputs, labels, steps):
    """The logits, the median seconds of a training step, and the bytes kept for its backward."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        logits = model(*inputs)
    F.cross_entropy(logits, labels).backward()  # this step also warms up

    seconds = []
    for _ in range(steps):
        model.zero_grad()
        start = now(labels.device)
        F.cross_entropy(model(*inputs), labels).backward()
        seconds.append(now(labels.device) - start)
    return logits.detach(), statistics.median(seconds), sum(kept.values())


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3, help="how many steps to time")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if min(options.batch, options.steps) < 1:
        parser.error("--batch and --steps must be at least 1")
    torch.manual_seed(0)
    model = Classifier().to(options.device)
    inputs, labels = random_stays(options.batch, options.device)

    before = measure(model, inputs, labels, options.steps)
    print(fk.accelerate(model))
    after = measure(model, inputs, labels, options.steps)

    print(f"\nThe whole model, forward and backward, {options.batch} stays on {options.device}")
    print(f"{'':8}{'time':>12}{'memory kept for backward':>28}")
    for name, (_, seconds, size) in (("before", before), ("after", after)):
        print(f"{name:8}{1e3 * seconds:9.1f} ms{size / 2**20:24.1f} MiB")
    print(f"{'gain':8}{before[1] / after[1]:11.1f}x{before[2] / after[2]:27.1f}x")
    print(f"Largest change in a logit: {(before[0] - after[0]).abs().max():.1e}")


if __name__ == "__main__":
    main()
