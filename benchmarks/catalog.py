"""Which cases a run covers: the named workloads, or sizes drawn from a seed."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.baselines import ATTENTION, MOE
from benchmarks.cases import attention, layers, moe, stand_ins, transformers
from benchmarks.machine import DEVICE

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
MAIN_DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
FORWARD, BOTH = "forward", "forward+backward"


class Entry(NamedTuple):
    subject: str
    workload: str
    build: Callable
    shape: tuple
    dtype: torch.dtype = MAIN_DTYPE
    direction: str = BOTH

    def __str__(self):
        name = f"{self.subject}-{self.workload}-{str(self.dtype)[6:]}-{self.direction}"
        return name.replace(" ", "_")


# subject: (builder, shapes by name, workloads). The first workload is also run forward alone and
# in the other dtypes.
SUBJECTS = {
    "attention": (attention.attention, ATTENTION, ["physionet", "mimic", "long"]),
    "gate": (moe.gate, MOE, ["small", "tutorial", "wide"]),
    "routing": (moe.routing, MOE, ["small", "tokens", "tutorial", "large"]),
    "experts": (moe.experts, MOE, ["small", "tokens", "tutorial", "wide", "large"]),
    "L1 gate": (moe.gate_l1, MOE, ["small", "tutorial"]),
    "attention with dropout": (attention.attention_with_dropout, ATTENTION, ["mimic", "physionet"]),
    "grouped_linear": (moe.grouped_linear, MOE, ["small"]),
    "log mixture": (moe.log_mixture, MOE, ["small", "wide"]),
    "nn.MoE": (layers.moe, MOE, ["small", "tokens"]),
    "nn.MultiTimeAttention": (layers.time_attention, ATTENTION, ["mimic", "physionet"]),
    "training step": (layers.training_step, layers.MODELS, list(layers.MODELS)),
    "compat attention": (stand_ins.attention, stand_ins.ATTENTION, ["notes", "physionet", "mimic"]),
    "compat attention with dropout": (
        stand_ins.attention_with_dropout,
        stand_ins.ATTENTION,
        ["notes", "physionet", "mimic"],
    ),
    "compat MoE": (stand_ins.mixture, stand_ins.MIXTURES, list(stand_ins.MIXTURES)),
    "compat tutorial layer": (stand_ins.separated_routers, MOE, ["small", "tutorial"]),
}
if DEVICE == "cuda" and moe.HAS_LIGER:
    SUBJECTS["SwiGLU experts"] = (moe.swiglu_experts, MOE, ["small", "tutorial", "large"])


def named_workloads():
    """The most telling first, since a run with a time limit drops the last."""
    by_subject = [
        [Entry(subject, name, build, shapes[name]) for name in names]
        for subject, (build, shapes, names) in SUBJECTS.items()
    ]
    firsts = [entries[0] for entries in by_subject]
    step = Entry(
        "step in a CUDA graph", "physionet", layers.graphed_step, layers.MODELS["physionet"]
    )
    return [
        *firsts,
        *([step] if DEVICE == "cuda" else []),
        step._replace(subject="training step under torch.compile", build=layers.compiled_step),
        *(entry for entries in by_subject for entry in entries[1:]),
        *(_forward_alone(entry) for entry in firsts),
        step._replace(
            subject="one prediction under torch.compile",
            build=layers.compiled_prediction,
            direction=FORWARD,
        ),
        *(entry._replace(dtype=t) for t in DTYPES if t != MAIN_DTYPE for entry in firsts),
        *(
            Entry("compat MoE with Adam", name, stand_ins.mixture_step, shape)
            for name, shape in stand_ins.STEPS.items()
        ),
        *(_transformers_blocks() if transformers.HAS_TRANSFORMERS else []),
    ]


# What the performance page shows, by subject.
HEADLINES = {
    "attention": ["physionet", "mimic", "long"],
    "gate": ["small", "tutorial"],
    "routing": ["small", "tokens"],
    "experts": ["small", "tokens", "wide"],
    "nn.MultiTimeAttention": ["mimic"],
    "nn.MoE": ["small"],
    "training step": ["physionet", "default sizes"],
    "one prediction": ["physionet"],
    "compat attention": ["notes"],
    "compat MoE": ["paper, joint"],
    "transformers training": ["Granite"],
    "transformers decoding": ["Granite"],
}


def is_headline(subject, workload, direction):
    """An operation counts with its backward pass, and inference without."""
    inference = subject in ("one prediction", "transformers decoding")
    return workload in HEADLINES.get(subject, ()) and (inference or direction == BOTH)


def headline_workloads():
    return [
        entry
        for entry in named_workloads()
        if entry.dtype == MAIN_DTYPE and is_headline(entry.subject, entry.workload, entry.direction)
    ]


def _transformers_blocks():
    for name, sizes in transformers.MODELS.items():
        # At OLMoE's size, one backward pass of "eager" takes up to a minute on a CPU.
        slow = name == "OLMoE" and DEVICE == "cpu"
        training = transformers.without_eager if slow else transformers.experts
        for dtype in (torch.bfloat16, torch.float32):
            for use, build, tokens, direction in [
                ("training", training, transformers.TOKENS, BOTH),
                ("prefill", transformers.experts, transformers.TOKENS, FORWARD),
                ("decoding", transformers.experts, 1, FORWARD),
            ]:
                yield Entry(f"transformers {use}", name, build, (tokens, *sizes), dtype, direction)


def _forward_alone(entry):
    if entry.build is layers.training_step:
        entry = entry._replace(subject="one prediction", build=layers.prediction)
    return entry._replace(direction=FORWARD)


def sweep(seed, count):
    """Sizes that nobody tuned to. Every fifth is inference on one sample."""
    draw = random.Random(seed)
    subjects = ["attention", "experts", "gate", "attention", "routing", "experts", "L1 gate"]
    subjects += ["nn.MultiTimeAttention", "nn.MoE"]
    entries = []
    for i in range(count):
        subject, alone = subjects[i % len(subjects)], i % 5 == 4
        shape = (_attention_shape if "attention" in subject.lower() else _moe_shape)(draw, alone)
        name = "x".join(map(str, shape))
        entries.append(
            Entry(subject, name, SUBJECTS[subject][0], shape, direction=FORWARD if alone else BOTH)
        )
    return entries


def _log_uniform(draw, lowest, highest):
    return round(math.exp(draw.uniform(math.log(lowest), math.log(highest))))


def _attention_shape(draw, alone):
    while True:
        batch = 1 if alone else _log_uniform(draw, 1, 512)
        heads, queries = _log_uniform(draw, 1, 8), _log_uniform(draw, 4, 256)
        keys, channels = _log_uniform(draw, 5, 16_000), _log_uniform(draw, 1, 1024)
        head_dim, fill = _log_uniform(draw, 4, 128), round(draw.uniform(0.3, 1), 1)
        rows = batch * heads * (queries + keys)
        if max(batch * heads * queries * keys, rows * max(channels, head_dim)) < 3e7:
            return batch, heads, queries, keys, head_dim, channels, fill


def _moe_shape(draw, alone):
    while True:
        tokens = (1 if alone else _log_uniform(draw, 1, 512)) * _log_uniform(draw, 1, 256)
        width, hidden = _log_uniform(draw, 16, 2048), _log_uniform(draw, 16, 2048)
        experts = _log_uniform(draw, 2, 256)
        k, skew = min(experts, draw.choice([2, 2, 3, 4, 8])), draw.choice([0, 0, 1, 2])
        # The last bound is for the padded rival, with every token at one expert.
        fits = tokens * experts * max(width, hidden) < 2e8
        if tokens * k * width * hidden < 3e9 and experts * width * hidden < 3e7 and fits:
            return tokens, width, hidden, experts, k, skew
