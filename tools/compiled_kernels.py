"""What the compiler makes of the named workloads for an H100. It needs no GPU and times nothing.

    python -m tools.compiled_kernels [WORD ...]

Only the rows whose names hold every WORD are compiled. All of them take a few minutes.
"""

import functools
import os
import sys

import torch

import fusemoe_kernels as fk
from benchmarks.catalog import SUBJECTS
from tests.support.offline import absent_gpu

ARCHITECTURE = 90
DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


def attention(shape, leaf, dropout_p=0.0):
    batch, heads, queries, keys, head_dim, channels, _ = shape
    query, key = leaf(1, heads, queries, head_dim), leaf(batch, heads, keys, head_dim)
    value = leaf(batch, keys, channels)
    mask = torch.empty(value.shape, dtype=torch.bool)
    return fk.mtand_attention(query, key, value, mask, dropout_p=dropout_p)


def gate(shape, leaf):
    tokens, width, _, count, k = shape
    return fk.topk_gate(leaf(tokens, width), leaf(count, width), k).weights


def experts(shape, leaf):
    tokens, width, hidden, count, k = shape
    plan = fk.route(torch.arange(tokens * k).view(tokens, k) % count, count)
    up = leaf(count, hidden, width), leaf(count, hidden)
    down = leaf(count, width, hidden), leaf(count, width)
    weights = torch.empty(tokens, k, requires_grad=True)
    return fk.expert_ffn(leaf(tokens, width), weights, plan, *up, *down)


# By their subjects in the catalog.
FORWARDS = {
    "attention": attention,
    "attention with dropout": functools.partial(attention, dropout_p=0.1),
    "gate": gate,
    "experts": experts,
}


def launches_of(forward, shape, dtype):
    """Of the forward and the backward pass, with a gradient for every input."""
    with absent_gpu(ARCHITECTURE) as launches:
        out = forward(shape, lambda *sizes: torch.empty(sizes, dtype=dtype, requires_grad=True))
        out.backward(torch.empty_like(out))
    return launches


def cells(launches):
    spills = {
        f"{each.kernel.strip('_').removesuffix('_kernel')} {each.spill_bytes}"
        for each in launches
        if each.spill_bytes
    }
    return [
        len(launches),
        max(each.registers for each in launches),
        round(max(each.shared_bytes for each in launches) / 1024),
        ", ".join(sorted(spills)) or 0,
    ]


def print_row(*row):
    print("|", " | ".join(map(str, row)), "|", flush=True)


def main(words):
    os.environ.pop("TRITON_INTERPRET", None)
    import triton

    print(f"Triton {triton.__version__}, sm_{ARCHITECTURE}\n")
    header = ["Workload"]
    for name in DTYPES:
        header += [f"{name}: launches", "registers", "shared KB", "spilled bytes"]
    print_row(*header)
    print("|---" * len(header) + "|")
    for subject, forward in FORWARDS.items():
        _, shapes, names = SUBJECTS[subject]
        for name in names:
            label = f"{subject}, {name}"
            if all(word in label for word in words):
                found = [launches_of(forward, shapes[name], dtype) for dtype in DTYPES.values()]
                print_row(label, *(cell for launches in found for cell in cells(launches)))


if __name__ == "__main__":
    main(sys.argv[1:])
