"""Sigmoid scores, the selection bias and groups of experts, alone and with the other options."""

import copy

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusemoe_kernels as fk
from tests.nn.cases import DEEPSEEK, NAMES, WIDTH, moe, multimodal, tokens, total
from tests.support.targets import TRITON, on_targets


def deepseek_v3(renormalize):
    """transformers' block, our layer, and their block's name for each of our other tensors."""
    theirs = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    config = theirs.DeepseekV3Config(
        hidden_size=16,
        moe_intermediate_size=8,
        n_routed_experts=12,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        n_shared_experts=2,
        routed_scaling_factor=2.5,
        norm_topk_prob=renormalize,
        experts_implementation="eager",
    )
    layer = fk.nn.MoE(
        16,
        8,
        12,
        3,
        gate="softmax",
        score="sigmoid",
        normalize="topk" if renormalize else "none",
        scale=2.5,
        bias_rate=0.001,
        expert_groups=4,
        top_groups=2,
        shared_experts=2,
        activation="swiglu",
        bias=False,
        balance=None,
    )
    names = {"gate.selection_bias": "gate.e_score_correction_bias"}
    return theirs.DeepseekV3MoE(config), layer, "shared_experts", names


def qwen2_moe(renormalize):
    theirs = pytest.importorskip("transformers.models.qwen2_moe.modeling_qwen2_moe")
    config = theirs.Qwen2MoeConfig(
        hidden_size=16,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=32,
        num_experts=6,
        num_experts_per_tok=2,
        norm_topk_prob=renormalize,
        experts_implementation="eager",
    )
    layer = fk.nn.MoE(
        16,
        8,
        6,
        2,
        gate="softmax",
        normalize="topk" if renormalize else "all",
        shared_experts=4,
        shared_gate=True,
        activation="swiglu",
        bias=False,
        balance=None,
    )
    names = {"shared_experts.gate_weight": "shared_expert_gate.weight"}
    return theirs.Qwen2MoeSparseMoeBlock(config), layer, "shared_expert", names


def converted(tensors, shared, names):
    """A block's weights or gradients, under our names."""
    gate, up, down = (tensors[f"{shared}.{name}_proj.weight"] for name in ("gate", "up", "down"))
    return {ours: tensors[own] for ours, own in names.items() if own in tensors} | {
        "gate.centroids": tensors["gate.weight"],
        "experts.w1": tensors["experts.gate_up_proj"],
        "experts.w2": tensors["experts.down_proj"],
        "shared_experts.w1": torch.cat([gate, up])[None],
        "shared_experts.w2": down[None],
    }


def assert_equals_transformers(family, renormalize, device):
    block, layer, shared, names = family(renormalize)
    for tensor in block.state_dict().values():
        torch.nn.init.normal_(tensor, std=0.25)
    layer.load_state_dict(converted(block.state_dict(), shared, names))
    x, results = torch.randn(3, 11, 16, device=device, requires_grad=True), []
    for y, module in ((layer.to(device)(x)[0], layer), (block.to(device)(x), block)):
        x.grad = None
        total(y).backward()
        grads = {name: weight.grad for name, weight in module.named_parameters()}
        results.append((y, x.grad, grads if module is layer else converted(grads, shared, names)))
    assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("family", [deepseek_v3, qwen2_moe])
def test_outputs_and_gradients_equal_those_of_transformers(family, renormalize, launches):
    assert_equals_transformers(family, renormalize, "cpu")
    assert launches.by_family == {(name, "native") for name in ("gate", "routing", "experts")}


@on_targets(TRITON)
def test_the_gpu_kernels_equal_transformers(target):
    assert_equals_transformers(deepseek_v3, True, target.device)


def test_the_bias_follows_the_loads_of_a_whole_step():
    layer = multimodal(bias_rate=0.25, capacity_factor=0.5, min_share=0.25, explore=0.5)
    unhindered, (x, mask) = copy.deepcopy(layer.gate).eval(), tokens(3, 30)
    optimizer = torch.optim.SGD(layer.parameters(), 0.0)
    x.requires_grad_()
    for part, reentrant in ((slice(10), False), (slice(10, 20), True)):
        total(checkpoint(layer, x[:, part], mask[:, part], use_reentrant=reentrant)).backward()
    layer(x[:, 20:], mask[:, 20:])
    layer.eval()(x + 5, mask)
    loads = (unhindered(x, mask).indices[..., None] == torch.arange(4)).sum((1, 2)).float()
    assert_close(layer.gate.pending["selection_bias"], loads)
    assert not layer.gate.selection_bias.any()
    for _ in range(2):
        optimizer.step()
        assert_close(layer.gate.selection_bias, 0.25 * (loads.mean(1, keepdim=True) - loads).sign())


@pytest.mark.parametrize("options", [dict(gate="softmax", score="sigmoid"), dict(gate="laplace")])
def test_the_bias_alone_evens_out_a_skewed_gate(options):
    layer, x = moe(bias_rate=0.01, balance=None, **options), torch.randn(400, WIDTH)
    x = x + 1.5 * layer.gate.centroids[0].detach()
    assert layer.decide(x).plan.counts.max() > 300
    for _ in range(80):
        counts = layer.decide(x).plan.counts
        layer.gate.update()
    assert (counts - 200).abs().max() < 25


def test_the_bias_keeps_small_steps_in_a_16_bit_model():
    for layer in (moe(bias_rate=1e-3).bfloat16(), moe(bias_rate=1e-3, dtype=torch.bfloat16)):
        layer.gate.selection_bias.copy_(torch.tensor([4, 4, 1, 1]))
        layer(torch.randn(5, WIDTH).bfloat16())
        layer.gate.update()
        assert_close(layer.gate.selection_bias, torch.tensor([3.999, 3.999, 1.001, 1.001]))


def test_a_state_without_a_bias_loads_as_a_bias_of_0():
    plain, used, inputs = moe(), moe(bias_rate=0), tokens()
    used.gate.selection_bias.normal_()
    used.load_state_dict({"experts.w1": plain.experts.w1}, strict=False)
    assert used.gate.selection_bias.all()
    for layer, assign in ((used, False), (moe(bias_rate=0.1, device="meta"), True)):
        layer.load_state_dict(plain.state_dict(), assign=assign)
        assert_close(layer(*inputs), plain(*inputs))


def test_the_loads_are_counted_in_a_compiled_graph():
    torch.compiler.reset()
    layer, inputs = moe(gate="softmax", **DEEPSEEK), tokens()
    twin = copy.deepcopy(layer)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*inputs), layer(*inputs))
        for own in (layer, twin):
            own.gate.update()
        assert_close(twin.gate.selection_bias, layer.gate.selection_bias)
    assert layer.gate.selection_bias.any()


@pytest.mark.gpu
def test_the_bias_trains_under_a_cuda_graph():
    layer = moe(gate="softmax", **DEEPSEEK, shared_experts=1, device="cuda")
    twin, x = copy.deepcopy(layer), torch.randn(99, WIDTH, device="cuda")
    optimizers = {own: torch.optim.SGD(own.parameters(), 1e-3) for own in (layer, twin)}

    def train(own):
        optimizers[own].zero_grad()
        total(own(x)).backward()
        optimizers[own].step()

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(twin)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        train(twin)
    train(layer)
    for _ in range(3):
        graph.replay()
        train(layer)
    assert_close(twin.state_dict(), layer.state_dict())


@hypothesis.given(st.sampled_from(["topk", "none"]), st.booleans(), st.integers(1, 3), st.data())
def test_moved_choices_stay_in_their_groups_and_follow_the_rule(normalize, by_name, k, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    rule = DEEPSEEK | dict(expert_groups=3, top_groups=2, normalize=normalize, explore=0.5)
    if by_name:
        rule = {"gate": {name: fk.nn.Gate(WIDTH, 9, k, kind="softmax", **rule) for name in NAMES}}
    options = {"gate": "softmax"} | rule | dict(capacity_factor=1.0, overflow="reroute")
    layer = fk.nn.MultimodalMoE(NAMES, WIDTH, 7, 9, k, **options)
    for bias in layer.gate.buffers():
        bias.normal_(std=0.3)
    x = torch.randn(3, 12, WIDTH)
    scores = layer.gate(x).logits.sigmoid()
    biased = scores + torch.stack(list(layer.gate.buffers())).view(3, 1, 9)
    groups = biased.view(36, 3, 3).topk(2).values.sum(-1).topk(2).indices
    routing = layer.decide(x)
    ended = torch.where(routing.plan.indices >= 0, routing.plan.indices, routing.asked)
    assert (ended[..., None] // 3 == groups[:, None]).any(-1).all()
    assert all(len(set(row)) == k for row in ended.tolist())
    weights = scores.view(36, 9).gather(1, ended)
    weights = weights / weights.sum(1, keepdim=True) if normalize == "topk" else weights
    assert_close(routing.weights, 2.5 * weights)


def test_rerouting_goes_by_the_biased_scores():
    layer = moe(top_k=1, bias_rate=0, capacity_factor=1, overflow="reroute")
    layer.gate.selection_bias.copy_(torch.tensor([2, 6, 0, 4]))
    assert layer.decide(torch.randn(4, WIDTH)).plan.indices.tolist() == [[1], [3], [0], [2]]


def test_a_minimum_share_reaches_a_group_that_no_token_wants():
    layer = moe(bias_rate=0, expert_groups=2, top_groups=1, min_share=0.25)
    layer.gate.selection_bias[:2] = 2
    assert layer.decide(torch.randn(8, WIDTH)).plan.counts[2:].tolist() == [2, 2]


def test_losses_see_sigmoid_scores_and_the_biased_load():
    layer, x = moe(gate="softmax", score="sigmoid", balance="usage"), torch.randn(40, WIDTH)
    scores = layer.gate(x).logits.sigmoid()
    assert_close(layer(x)[1], 0.01 * (scores / scores.sum(1, keepdim=True)).mean(0).square().sum())

    layer = moe(bias_rate=0, noisy=True)
    layer.gate.selection_bias[:2] = 2
    torch.manual_seed(3)
    expected = fk.balance_loss(layer.gate(x), coef=0.01)
    torch.manual_seed(3)
    assert_close(layer(x)[1], expected)


def test_two_levels_are_scaled_once():
    options = dict(score="sigmoid", scale=3, capacity_factor=1, overflow="reroute")
    layer = fk.nn.HierarchicalMoE(WIDTH, 7, (3, 3), (2, 2), gate="softmax", **options)
    assert_close(layer.decide(torch.randn(20, WIDTH)).weights.sum(1), torch.full((20,), 3.0))
