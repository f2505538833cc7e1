"""Sizes, strides and repeatability."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusemoe_kernels as fk
from tests.contract.subjects import (
    LAYERS,
    OPERATIONS,
    assert_close,
    assert_same_bits,
    floats_of,
    leaves_of,
    map_tensors,
    on_subjects,
    step,
    weighted_sum,
)


def reversed_axes(x):
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def every_other(x):
    return torch.stack([torch.ones_like(x), x], -1)[..., 1]


def unaligned(x):
    return torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape)


def expanded(x):
    return x[:1].expand(x.shape)


@on_subjects()
@pytest.mark.parametrize("layout", [reversed_axes, every_other, unaligned, expanded])
def test_any_layout_of_inputs_and_gradients(subject, target, layout):
    module, arguments = subject.make(device=target.device)

    def run(relayout):
        torch.manual_seed(1)
        given = map_tensors(relayout, arguments)
        outputs = [x for x in floats_of(module(*given)) if x.ndim]
        torch.manual_seed(2)
        grads = [relayout(torch.randn(x.shape, device=x.device)) for x in outputs]
        return outputs + list(torch.autograd.grad(outputs, leaves_of(module, given), grads))

    found, expected = (
        run(layout),
        run(lambda x: layout(x).clone(memory_format=torch.contiguous_format)),
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@on_subjects()
def test_nothing_to_do(subject, target):
    module, arguments = subject.make(0, target.device)
    with fk.use_backend("reference"):
        expected = step(module, arguments)
    assert_same_bits(step(module, arguments), expected)
    assert all(x.count_nonzero() == 0 for x in expected)


@on_subjects()
def test_inputs_and_saved_tensors_are_not_written_to(subject, target):
    module, arguments = subject.make(device=target.device)
    watched = [(x, x.clone()) for x in [*tree_leaves(arguments), *module.parameters()]]

    def watch(x):
        watched.append((x, x.clone()))
        return x

    with torch.autograd.graph.saved_tensors_hooks(watch, lambda x: x):
        outputs = [x for x in floats_of(module(*arguments)) if x.requires_grad]
    torch.autograd.grad(
        outputs, leaves_of(module, arguments), [watch(torch.randn_like(x)) for x in outputs]
    )
    torch.testing.assert_close(*zip(*watched, strict=True), rtol=0, atol=0, equal_nan=True)


@on_subjects(interpreted=False)
def test_the_same_bits_on_every_run(subject, target, dtype):
    torch.use_deterministic_algorithms(True)
    module, arguments = subject.make(300, target.device, dtype)
    first = step(module, arguments)
    for _ in range(20 if target.device == "cuda" else 2):
        torch.testing.assert_close(step(module, arguments), first, rtol=0, atol=0)


@on_subjects(LAYERS)
def test_layers_match_float64(subject, target):
    module, arguments = subject.make(device=target.device)
    found = step(module.eval(), arguments)
    module, arguments = subject.make(device=target.device, dtype=torch.float64)
    assert_close(found, step(module.eval(), arguments))


@on_subjects(OPERATIONS, interpreted=False)
def test_each_gradient_alone(subject, target):
    """Kernels skip the gradients that nobody needs, which must not change the others."""
    module, arguments = subject.make(device=target.device)
    leaves = leaves_of(module, arguments)
    expected = step(module, arguments)[-len(leaves) :]
    for wanted, gradient in zip(leaves, expected, strict=True):
        for leaf in leaves:
            leaf.requires_grad_(leaf is wanted)
        torch.manual_seed(1)
        assert_close(
            torch.autograd.grad(weighted_sum(floats_of(module(*arguments))), wanted), [gradient]
        )
