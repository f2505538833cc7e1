"""torch.compile, and the operators as torch.library sees them."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import fusemoe_kernels as fk
from fusemoe_kernels.runtime import kernel_op
from tests.contract.subjects import LAYERS, MODEL, OPERATIONS, assert_close, on_subjects, step


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


# The model holds the two that are left out.
@on_subjects([s for s in OPERATIONS + LAYERS if s.name not in ("ffn", "MoE")], interpreted=False)
def test_sizes_share_one_full_graph(subject, target, launches):
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return make_boxed_func(graph.forward)

    module, _ = subject.make(device=target.device)
    compiled = torch.compile(
        module, fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=keep)
    )
    # The first size equals none of the fixed ones, or the compiler would tie them together.
    for n in (23, 7, 19):
        arguments = subject.arguments(n, target.device)
        launches.clear()
        with torch.compiler.set_stance("default" if n == 23 else "fail_on_recompile"):
            found = step(module, arguments, compiled)
        assert launches
        assert_close(found, step(module, arguments))
    assert "fusemoe_kernels" in graphs[-1].code


@on_subjects([MODEL])
def test_inductor_with_dynamic_shapes(subject, target):
    torch._C._set_deterministic_algorithms(False)
    module, _ = subject.make(device=target.device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(fallback_random=True):
        for n in (23, 7):
            arguments = subject.arguments(n, target.device)
            assert_close(step(module.eval(), arguments, compiled), step(module, arguments))


@on_subjects([OPERATIONS[-1]], interpreted=False)
def test_inductor_replays_dropout_in_the_backward(subject, target):
    """With its own random numbers. The output is linear in w2, so w2 . grad gives the loss back."""
    module, arguments = subject.make(device=target.device)
    *rest, w2, _ = arguments
    compiled = torch.compile(module, fullgraph=True)
    losses = [compiled(*rest, w2, None).sum() for _ in range(2)]
    assert losses[0] != losses[1]
    assert_close([(w2 * torch.autograd.grad(losses[0], w2)[0]).sum()], losses[:1], 1e-4)


@on_subjects([OPERATIONS[0]])
def test_a_compiled_function_follows_use_backend(subject, target, launches):
    module, arguments = subject.make(device=target.device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with fk.use_backend("reference"):
        expected = step(module, arguments, compiled)
    assert not launches
    assert_close(step(module, arguments, compiled), expected)


@on_subjects([*OPERATIONS, LAYERS[0]], interpreted=False)
def test_opcheck(subject, target):
    calls = {}

    class Record(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == kernel_op.NAMESPACE:
                calls[function] = [x.detach() if torch.is_tensor(x) else x for x in args]
            return function(*args, **kwargs or {})

    with Record():
        step(*subject.make(device=target.device))
    assert calls
    for operator, arguments in calls.items():
        torch.library.opcheck(operator, arguments)
