"""What travels between ranks, whatever each of them brings."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import TOLERANCES, relative_error
from fusemoe_kernels.distributed import collectives, meshes
from fusemoe_kernels.runtime import kernel_op
from tests.distributed import cases
from tests.distributed.cases import WIDTH, assert_close, build, whole
from tests.distributed.worlds import on_ranks


class Traffic(TorchDispatchMode):
    """Records each all-to-all's input, and the other collectives."""

    def __init__(self):
        super().__init__()
        self.sent, self.others = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if "all_to_all" in function.name():
            self.sent.append(args[0])
        elif function.namespace == "c10d":
            self.others.append(function.name())
        return function(*args, **(kwargs or {}))


def assert_one_step_matches(model, plain, inputs):
    """`inputs` has each rank's x. Compares outputs, and the gradients of x and of the experts."""
    own = inputs[dist.get_rank()]
    x = own.detach().requires_grad_(own.requires_grad)
    outputs, loss = cases.run(model, (x,))
    loss.backward()
    results = [cases.run(plain, (given,)) for given in inputs]
    sum(loss for _, loss in results).backward()
    assert_close(outputs, results[dist.get_rank()][0])
    assert_close(x.grad, own.grad)
    for found, expected in zip(model.experts.parameters(), plain.experts.parameters(), strict=True):
        assert_close(whole(found.grad), expected.grad / len(inputs))


@given(
    tokens=st.lists(st.integers(0, 20), min_size=2, max_size=2),
    wants_gradient=st.lists(st.booleans(), min_size=2, max_size=2),
    experts=st.integers(2, 9),
    top_k=st.integers(1, 2),
    factor=st.sampled_from([None, 0.0, 0.5, 1.25, 9.0]),
)
@example(tokens=[0, 0], wants_gradient=[True, True], experts=2, top_k=1, factor=None)
@example(tokens=[0, 0], wants_gradient=[True, True], experts=2, top_k=1, factor=1.0)
@example(tokens=[7, 0], wants_gradient=[True, False], experts=3, top_k=2, factor=None)
@on_ranks(2)
def test_any_sizes(tokens, wants_gradient, experts, top_k, factor):
    plain = cases.moe(experts, top_k=top_k, capacity_factor=factor)
    inputs = [
        torch.randn(count, WIDTH, requires_grad=wanted)
        for count, wanted in zip(tokens, wants_gradient, strict=True)
    ]
    assert_one_step_matches(fk.distributed.expert_parallel(copy.deepcopy(plain)), plain, inputs)


@on_ranks(2)
def test_one_rank_wants_an_input_gradient_behind_a_frozen_gate():
    plain = build("moe")
    plain.gate.requires_grad_(False)
    inputs = [torch.randn(5, WIDTH, requires_grad=wanted) for wanted in (True, False)]
    assert_one_step_matches(fk.distributed.expert_parallel(copy.deepcopy(plain)), plain, inputs)


@pytest.mark.parametrize("factor", [None, 4.0])
@on_ranks(2)
def test_a_rank_whose_experts_are_all_idle(factor):
    plain = cases.moe(capacity_factor=factor)
    plain.gate.centroids.data[2:] += 100
    model = fk.distributed.expert_parallel(copy.deepcopy(plain))
    assert_one_step_matches(model, plain, [torch.randn(count, WIDTH) for count in (30, 11)])
    for parameter in model.experts.parameters():
        assert parameter.grad.to_local().any() == (dist.get_rank() == 0)


@on_ranks(2)
def test_without_a_capacity_only_used_rows_travel():
    model = fk.distributed.expert_parallel(build("moe"))
    x = torch.randn(10, WIDTH).index_fill(0, torch.arange(7, 10), torch.nan)
    with Traffic() as traffic:
        y, _ = model(x, torch.arange(10) < 7)
    counts, rows, _ = traffic.sent
    assert (counts.shape, rows.shape) == ((4,), (7 * 2, WIDTH))
    assert y[:7].isfinite().all() and y[:7].all() and not y[7:].any()


@pytest.mark.parametrize(("max_tokens", "capacity", "others"), [(None, 10, 1), (30, 15, 0)])
@on_ranks(2)
def test_with_a_capacity_the_size_is_fixed(max_tokens, capacity, others):
    model = fk.distributed.expert_parallel(cases.moe(capacity_factor=1.0), max_tokens=max_tokens)
    x = torch.randn((20, 3)[dist.get_rank()], WIDTH, requires_grad=True)
    with Traffic() as traffic:
        model(x)[0].sum().backward()
    assert [list(sent.shape) for sent in traffic.sent] == [[4]] + [[4 * capacity, WIDTH]] * 4
    assert len(traffic.others) == others


@pytest.mark.parametrize("max_tokens", [None, 30])
@on_ranks(2)
def test_with_a_capacity_the_host_reads_nothing_from_the_device(max_tokens):
    """Meta tensors have no values, so any read would raise."""
    with torch.device("meta"):
        model = cases.moe(capacity_factor=1.0)
    fk.distributed.expert_parallel(model, max_tokens=max_tokens)
    x = torch.empty((20, 3)[dist.get_rank()], WIDTH, device="meta")

    def kernel(rows, *_, **options):  # its reference, which meta tensors take, does read values
        return rows.clone()

    with mock.patch("fusemoe_kernels.distributed.experts.expert_ffn", kernel):
        assert model(x)[0].shape == x.shape


@on_ranks(2)
def test_a_group_without_a_cpu_backend_gets_one_for_its_hosts():
    plain = build("capacity")
    dist.new_group([0])  # so that the ranks have made different numbers of groups
    group = dist.new_group([0, 1])
    names = dist.get_pg_count()
    with mock.patch.object(meshes, "_backends", return_value="cuda:nccl"):
        model = copy.deepcopy(fk.distributed.expert_parallel(copy.deepcopy(plain), group))
    assert model.experts.hosts.get_group() is not group
    assert dist.get_pg_count() == names
    assert_one_step_matches(model, plain, [torch.randn(count, WIDTH) for count in (4, 17)])


@on_ranks(2)
def test_without_torchs_private_collectives():
    plain, inputs = build("moe"), [torch.randn(n, WIDTH, requires_grad=True) for n in (4, 17)]
    model = fk.distributed.expert_parallel(copy.deepcopy(plain))
    with mock.patch.object(collectives, "_functional", None):
        assert_one_step_matches(model, plain, inputs)
        assert collectives.sum_over(model.experts.mesh, torch.ones(())) == 2


@pytest.mark.parametrize("kind", ["moe", "capacity"])
@on_ranks(2)
def test_fused_kernels_run_on_both_sides(kind):
    model = fk.distributed.expert_parallel(build(kind))
    with mock.patch.object(kernel_op, "launch", wraps=kernel_op.launch) as launch:
        model(torch.randn(8, WIDTH, requires_grad=True))[0].sum().backward()
    ran = {call.args[1] for call in launch.call_args_list if call.args[2] == "native"}
    assert ran >= {"plan_routes", "gather_rows", "ffn_forward", "sum_choices", "ffn_backward"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("factor", [None, 1.0])
@on_ranks(2)
def test_autocast_sends_16_bits_and_keeps_float32_gradients(dtype, factor):
    plain = fk.nn.MoE(32, 48, 4, capacity_factor=factor)
    model = fk.distributed.expert_parallel(copy.deepcopy(plain))
    inputs = [torch.randn(count, 32) for count in (50, 31)]
    with torch.autocast("cpu", dtype), Traffic() as traffic:
        y, _ = model(inputs[dist.get_rank()])
    y.float().square().sum().backward()
    expected = [plain(x)[0] for x in inputs]
    (torch.cat(expected).square().sum() / 2).backward()
    assert [sent.dtype for sent in traffic.sent[1:]] == [y.dtype] * 2 == [dtype] * 2
    assert relative_error(y, expected[dist.get_rank()]) < TOLERANCES[dtype]
    for found, wanted in zip(model.experts.parameters(), plain.experts.parameters(), strict=True):
        assert found.grad.dtype == torch.float32
        assert relative_error(whole(found.grad), wanted.grad) < TOLERANCES[dtype]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("factor", [None, 1.0])
@on_ranks(2)
def test_dropout_acts_in_training_alone(mode, factor):
    plain = cases.moe(dropout=0.5, capacity_factor=factor)
    model = fk.distributed.expert_parallel(copy.deepcopy(plain))
    x = torch.randn(8 + dist.get_rank(), WIDTH)
    with mode():
        assert not torch.allclose(model(x)[0], model(x)[0])
        assert_close(model.eval()(x), plain.eval()(x))


@pytest.mark.parametrize(
    ("factor", "max_tokens"),
    [(1.0, 30), *[pytest.param(factor, None, marks=pytest.mark.slow) for factor in (None, 1.0)]],
)
@on_ranks(2)
def test_compiled(factor, max_tokens):
    plain = cases.moe(capacity_factor=factor)
    model = fk.distributed.expert_parallel(copy.deepcopy(plain), max_tokens=max_tokens)
    torch.compiler.reset()
    model.compile(fullgraph=max_tokens is not None, dynamic=True, backend="aot_eager")
    for counts in ((7, 19), (11, 9)):
        plain.zero_grad()
        model.zero_grad()
        assert_one_step_matches(model, plain, [torch.randn(count, WIDTH) for count in counts])
