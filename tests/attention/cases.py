"""Inputs for the attention tests."""

import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import compare
from fusemoe_kernels.check import with_constant_denominators

MASKS = ("cells", "crowded", "steps", "column", "full", None)


def make_inputs(
    device="cpu",
    dtype=torch.float32,
    *,
    batch=2,
    heads=1,
    queries=5,
    keys=9,
    head_dim=8,
    channels=11,
    mask="cells",
    shared=("query",),
    grads=("query", "key", "value"),
):
    """Ragged samples, of which only the first has all its keys.

    The CPU kernels have a path each for sparse cells, crowded cells and whole steps.
    """
    real = torch.arange(keys) < torch.linspace(keys, keys / 2, batch)[:, None]
    steps = real & (torch.rand(batch, keys) < 0.8)
    masks = {
        "cells": real[..., None] & (torch.rand(batch, keys, channels) < 0.3),
        "crowded": real[..., None] & (torch.rand(batch, keys, channels) < 0.9),
        "steps": steps,
        "column": steps[..., None],
        "full": real[..., None].repeat(1, 1, channels),
    }
    shapes = {
        "query": (1 if "query" in shared else batch, heads, queries, head_dim),
        "key": (1 if "key" in shared else batch, heads, keys, head_dim),
        "value": (batch, keys, channels),
    }
    inputs = {
        name: torch.randn(shape).to(device, dtype).requires_grad_(name in grads)
        for name, shape in shapes.items()
    }
    return inputs | {"mask": mask and masks[mask].to(device)}


def check(inputs, **options):
    rows = compare(fk.mtand_attention, inputs | options, with_constant_denominators)
    assert all(row.passed for row in rows), rows


def results(inputs, grad=None, attention=fk.mtand_attention, **options):
    """The output and every gradient, from a fixed random state."""
    torch.manual_seed(1)
    out = attention(**inputs, **options)
    leaves = [x for x in inputs.values() if x is not None and x.requires_grad]
    grad = torch.randn(out.shape).to(out) if grad is None else grad
    return out, *torch.autograd.grad(out, leaves, grad)


def assert_same_bits(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert torch.equal(one, other)
