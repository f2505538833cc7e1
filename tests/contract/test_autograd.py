"""Checkpointing, autocast, inference, higher derivatives and torch.func."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import CheckpointError, checkpoint

import fusemoe_kernels as fk
from tests.contract.subjects import (
    OPERATIONS,
    SUBJECTS,
    assert_close,
    assert_same_bits,
    floats_of,
    leaves_of,
    map_tensors,
    on_subjects,
    step,
    weighted_sum,
)


def checkpointed(module, backend, **options):
    def call(*arguments):
        flat, structure = tree_flatten(arguments)

        def inner(*flat):
            with fk.use_backend(backend()):
                return tuple(floats_of(module(*tree_unflatten(flat, structure))))

        return checkpoint(inner, *flat, **options)

    return call


@on_subjects()
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout_and_noise(subject, target, reentrant):
    module, arguments = subject.make(device=target.device)
    call = checkpointed(module, lambda: target.backend, use_reentrant=reentrant)
    assert_close(step(module, arguments, call), step(module, arguments), 1e-6)


@on_subjects(OPERATIONS)
@pytest.mark.parametrize("reference_first", [False, True])
def test_a_checkpoint_recomputed_on_another_backend_raises(subject, target, reference_first):
    module, arguments = subject.make(device=target.device)
    turns = [target.backend, "reference"] if reference_first else ["reference", target.backend]
    with pytest.raises(CheckpointError):
        step(module, arguments, checkpointed(module, turns.pop, use_reentrant=False))
    module(*arguments)  # the recomputation may have stopped before its first kernel


@on_subjects(OPERATIONS)
def test_the_backward_follows_the_forward(subject, target, launches):
    module, arguments = subject.make(device=target.device)
    loss, forward = weighted_sum(floats_of(module(*arguments))), len(launches)
    with fk.use_backend("reference"):
        loss.backward()
    assert target.backend in {backend for _, backend in launches[forward:]}


@on_subjects()
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_and_the_gradient_scaler(subject, target, narrow):
    module, arguments = subject.make(device=target.device)
    leaves = leaves_of(module, arguments)
    optimizer = torch.optim.SGD(leaves, lr=0.0)
    scaler = torch.amp.GradScaler(target.device, init_scale=2.0)
    for factor, next_scale in [(1.0, 2.0), (torch.inf, 1.0)]:
        optimizer.zero_grad()
        with torch.autocast(target.device, narrow):
            loss = weighted_sum(floats_of(module(*arguments)))
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert {leaf.grad.dtype for leaf in leaves} == {torch.float32}
        assert scaler.get_scale() == next_scale


@on_subjects()
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_inference_then_training(subject, target, mode):
    module, arguments = subject.make(device=target.device)
    torch.manual_seed(1)
    with mode():
        found = floats_of(module(*map_tensors(torch.clone, arguments)))
    assert_close(found, step(module, arguments)[: len(found)], 1e-6)


@on_subjects(interpreted=False)
def test_a_second_derivative_raises_and_names_the_cure(subject, target):
    module, arguments = subject.make(device=target.device)
    leaves = leaves_of(module, arguments)
    with pytest.raises(RuntimeError, match=r'second derivative.*use_backend\("reference"\)'):
        torch.autograd.grad(weighted_sum(floats_of(module(*arguments))), leaves, create_graph=True)
    with fk.use_backend("reference"):
        loss = weighted_sum([x.square() for x in floats_of(module(*arguments))])
    penalty = sum(g.square().sum() for g in torch.autograd.grad(loss, leaves, create_graph=True))
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(penalty, leaves, materialize_grads=True)
    )


def as_function_of_first(module, arguments):
    flat, structure = tree_flatten(arguments)

    def loss(first):
        torch.manual_seed(1)
        return weighted_sum(floats_of(module(*tree_unflatten([first, *flat[1:]], structure))))

    return loss, flat[0]


@on_subjects(interpreted=False)
def test_torch_func_grad_and_jvp(subject, target):
    module, arguments = subject.make(device=target.device)
    loss, first = as_function_of_first(module, arguments)
    (expected,) = torch.autograd.grad(loss(first), first)
    assert_close([torch.func.grad(loss)(first)], [expected])
    assert_close([torch.func.jvp(loss, (first,), (expected,))[1]], [expected.square().sum()])


@on_subjects(interpreted=False)
def test_forward_mode_with_dual_tensors(subject, target):
    module, arguments = subject.make(device=target.device)
    loss, first = as_function_of_first(module, arguments)
    (expected,) = torch.autograd.grad(loss(first), first)
    with torch.autograd.forward_ad.dual_level():
        dual = loss(torch.autograd.forward_ad.make_dual(first.detach(), expected))
        assert_close(
            [torch.autograd.forward_ad.unpack_dual(dual).tangent], [expected.square().sum()]
        )


@on_subjects(interpreted=False)
def test_vmap(subject, target):
    module, arguments = subject.make(device=target.device)
    loss, first = as_function_of_first(module, arguments)
    batch = torch.stack([first, -first])
    expected = torch.stack([loss(x) for x in batch])
    mapped = torch.func.vmap(loss, randomness="same")
    if "MoE" in subject.name or subject.name == "DenseFusion":
        with pytest.raises(RuntimeError, match=r"^vmap: "):  # the routing itself would be batched
            mapped(batch)
    else:
        assert_close([mapped(batch)], [expected], 1e-4)


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_float64_runs_on_the_reference(subject, launches):
    module, arguments = subject.make(dtype=torch.float64)
    found = step(module, arguments)
    assert {x.dtype for x in tree_leaves(found)} == {torch.float64}
    assert {name for name, _ in launches} <= {"plan_routes"}
    with fk.use_backend("reference"):
        assert_same_bits(found, step(module, arguments))
