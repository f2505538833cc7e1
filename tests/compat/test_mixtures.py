import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from fixtures.originals import fusemoe as original_fusemoe
from fusemoe_kernels import monitor
from fusemoe_kernels.compat import accelerate, fusemoe
from tests.compat.cases import (
    MIXTURES,
    arguments,
    assert_close,
    gradients_by_key,
    make,
    moved,
    original,
    pair,
    randomize_routers,
    seeded_call,
)


@given(
    kind=st.sampled_from(["joint", "permod", "disjoint"]),
    gating=st.sampled_from(["softmax", "laplace", "gaussian"]),
    modalities=st.sampled_from([1, 2, 4]),
    experts=st.integers(8, 11),
    batch=st.integers(1, 20),
    data=st.data(),
)
def test_a_seed_gives_the_originals_routing(kind, gating, modalities, experts, batch, data):
    torch.manual_seed(0)
    old, new = pair(
        kind,
        gating=gating,
        num_modalities=modalities,
        num_experts=experts,
        top_k=data.draw(st.integers(1, experts)),
        disjoint_top_k=data.draw(st.integers(1, experts // modalities)),
    )
    args = [list(torch.randn(modalities, batch, 8 // modalities))], {"loss_coef": 0.5}
    results = []
    for layer in (new, old):
        torch.manual_seed(1)
        results.append((layer(*args[0], **args[1]), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("hidden_act", original_fusemoe.ACTIVATIONS)
def test_activations(hidden_act):
    old, new = pair("joint", hidden_act=hidden_act, gating="softmax")
    args = (10 * torch.randn(40, 8),)  # past gelu_10's clipping
    fed_back, results = torch.randn(40, 7), []
    for layer in (new, old):
        y, aux = seeded_call(layer, args)
        y.backward(fed_back)
        results.append([y, aux, gradients_by_key(layer)["experts.0.fc1.weight"]])
    assert_close(*results)


def test_huge_layers_are_taken_apart(as_if_huge, launches):
    args, fed_back, results = (torch.randn(2, 8),), torch.randn(2, 7), []
    for layer in reversed(pair("joint")):
        for seed in (1, 2):
            y, _ = seeded_call(layer, args, seed)
            y.backward(fed_back)
        results.append([y, gradients_by_key(layer)])
    assert_close(*results)
    assert ("add_weight_gradient", "native") in launches


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_huge_layers_replays_their_dropout(as_if_huge, reentrant):
    layer, x = make("joint", dropout=0.5), torch.randn(9, 8, requires_grad=True)
    results = []
    for call in (layer, lambda x: checkpoint(layer, x, use_reentrant=reentrant)):
        x.grad, (y, _) = None, seeded_call(call, (x,))
        y.sum().backward()
        results.append([y, x.grad])
    assert_close(*results)


def test_hierarchical_routing_and_loss_with_trained_routers():
    """Against the original's loop over groups, given our routers and our noise."""
    new, old = randomize_routers(make("hierarchical")), original("hierarchical")
    old.load_state_dict(new.state_dict(), strict=False)
    x = torch.randn(9, 8, requires_grad=True)
    with torch.no_grad():
        new.outer.w_gate[:, 2] = 100  # an empty group
    found = seeded_call(new, (x,))

    torch.manual_seed(1)
    gates, aux = old.route(x, new.outer.w_gate, new.outer.w_noise, "laplace", 2, True)
    y = torch.zeros(9, 7)
    for group, pool in enumerate(old.experts):
        own, noise = gates[:, group] > 0, torch.randn(9, 4)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "randn_like", lambda _, rows=noise[own]: rows)
            router = new.inner[group].w_gate, new.inner[group].w_noise
            inner, loss = old.route(x[own], *router, "softmax", 2, True)
        y[own] += gates[own, group, None] * old.weighted_sum(x[own], inner, pool)
        aux = aux + loss / 3
    expected = [y, 0.01 * aux]

    assert not gates[:, 2].any()
    assert_close(found, expected)
    leaves = [x, *new.outer.parameters(), *new.inner.parameters()]
    fed_back = [torch.randn(9, 7), torch.tensor(100.0)]
    assert_close(*(torch.autograd.grad(r, leaves, fed_back) for r in (found, expected)), 1e-4)


@pytest.mark.parametrize("kind", MIXTURES)
def test_every_router_trains(kind):
    layer = make(kind, gating=["softmax"] * 2 if kind == "hierarchical" else "softmax")
    y, aux = layer(*arguments(kind, 30))
    ((y * torch.randn_like(y)).sum() + aux).backward()
    gradients = gradients_by_key(layer)
    assert all(gradients[key].any() for key in gradients if "w_" in key)


@pytest.mark.parametrize("kind", MIXTURES)
def test_noise_needs_train_and_training_mode_and_noisy_gating(kind):
    layer, args = randomize_routers(make(kind)), arguments(kind)
    clean = seeded_call(layer, (*args, False))
    assert not torch.allclose(layer(*args)[0], clean[0])
    state = torch.get_rng_state()
    assert_close(layer.eval()(*args), clean, 0)
    layer.noisy_gating = False
    assert_close(layer.train()(*args), clean, 0)
    assert torch.equal(state, torch.get_rng_state())
    layer(*args)[0].sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())  # as DDP needs


def test_the_originals_evaluation_can_be_had_back():
    (old, new), args = pair("permod", dropout=0.5), arguments("permod")
    new.eval().training = True
    assert_close(seeded_call(new, args), seeded_call(old.eval(), args))


@pytest.mark.filterwarnings("ignore:this checkpoint has no")
@pytest.mark.parametrize("loaded", [False, True], ids=["swapped", "loaded"])
@pytest.mark.parametrize("kind", MIXTURES[1:])
def test_untrained_routers_evaluate_as_in_the_original(kind, loaded):
    old, args = original(kind).eval(), arguments(kind, 40)
    expected = seeded_call(old, args)
    if loaded:
        layer = make(kind).eval()
        layer.load_state_dict(old.state_dict())
    else:
        layer = old
        assert accelerate(layer).swapped
    with monitor.record(layer) as recording:
        found = seeded_call(layer, args)
    (tallies,) = recording.layers.values()
    assert all(tally.served.count_nonzero() > 2 for tally in tallies.values())
    if kind == "hierarchical":  # whose inner noise is drawn for other rows
        expected = seeded_call(layer.train(), args)
    assert_close(found, expected)


@pytest.mark.parametrize("on_host", [True, False])
def test_each_router_loses_its_noise_in_eval_once_it_is_trained(on_host, monkeypatch):
    monkeypatch.setattr("fusemoe_kernels.compat.routers.is_on_host", lambda _: on_host)
    (old, new), ((first, second),) = pair("permod"), arguments("permod", 20)
    new.eval()
    assert_close(seeded_call(new, ([first, second],)), new([first, second], train=False), 0)

    with torch.no_grad():
        for layer in (old, new):
            layer.w_gate[0].zero_()
    found = seeded_call(new, ([first, second],))
    old.w_gate, old.w_noise = old.w_gate[:1], old.w_noise[:1]
    noisy = seeded_call(old, ([first],))
    clean = make("permod", num_modalities=1, moe_input_size=4)
    clean.experts, clean.w_gate[0] = new.experts, new.w_gate[1]
    assert_close(found, [a + b for a, b in zip(noisy, clean([second], train=False), strict=True)])


def test_one_expert_gives_its_log_softmax_and_no_loss():
    old, new = pair("joint", num_experts=1, top_k=1)
    x = torch.randn(5, 8)
    assert_close(new(x), [old.experts[0](x), torch.tensor(0.0)])


def test_a_mixture_below_float32s_range_is_exact():
    old, new = pair("joint", gating="softmax")
    for layer in (old, new):
        for e in range(6):
            layer.state_dict()[f"experts.{e}.fc2.bias"][0] = -300
    x = torch.randn(5, 8, requires_grad=True)
    assert (old(x)[0][:, 0] > -37).all()
    y, _ = new.eval()(x)
    assert (y[:, 0] < -290).all() and torch.autograd.grad(y.sum(), x)[0].isfinite().all()
    assert_close(y, new.double()(x.double())[0])


@pytest.mark.parametrize("hidden_act", ["gelu", "mish"])  # in the kernel, and between two
def test_dropout_is_the_originals_module(hidden_act):
    layer = make("joint", dropout=0.5, noisy_gating=False, hidden_act=hidden_act)
    args = arguments("joint")
    assert not torch.equal(layer(*args)[0], layer(*args)[0])
    clean = layer.eval()(*args)[0]
    assert torch.equal(clean, layer(*args)[0])
    layer.apply(lambda part: part.train() if isinstance(part, torch.nn.Dropout) else None)
    assert not torch.equal(clean, layer(*args)[0])


@pytest.mark.parametrize("kind", MIXTURES)
def test_results_are_float32(kind, dtype):
    layer = make(kind).to(dtype)
    assert [x.dtype for x in layer(*moved(arguments(kind), dtype))] == [torch.float32] * 2


def test_configs():
    config = fusemoe.MoEConfig(4, 8, 5, 7, "permod", "laplace", 2, max_position_embeddings=9)
    assert (config.top_k, config.dropout, config.max_position_embeddings) == (4, 0.1, 9)
    theirs = original_fusemoe.MoEConfig(4, 8, 5, 7, "permod", gating="laplace", num_modalities=2)
    assert repr(fusemoe.MoE(theirs)) == repr(fusemoe.MoE(config))
    old, new = original("disjoint"), make("disjoint")
    attributes = {k: x for k, x in vars(old).items() if not k.startswith(("_", "w_"))}
    assert attributes == {name: getattr(new, name) for name in attributes}


def test_a_tensor_as_loss_coef():
    layer, args = make("permod"), arguments("permod")
    assert_close(
        seeded_call(layer, (*args, True, torch.tensor(0.3))), seeded_call(layer, (*args, True, 0.3))
    )


@pytest.mark.parametrize(
    "kind, options, error, message",
    [
        ("shared", {}, ValueError, "router_type must be one of .* got 'shared'"),
        ("joint", {"gating": "l1"}, ValueError, "gating must be one of"),
        ("joint", {"hidden_act": "elu"}, ValueError, "hidden_act must be one of"),
        ("joint", {"top_k": 7}, ValueError, "top_k must be at most 6, got 7"),
        ("disjoint", {"disjoint_top_k": 4}, ValueError, "disjoint_top_k must be at most 3"),
        ("hierarchical", {"top_k": 2}, TypeError, "top_k must be a pair"),
        ("hierarchical", {"top_k": [4, 1]}, ValueError, "top_k must be at most 3"),
    ],
)
def test_bad_settings(kind, options, error, message):
    with pytest.raises(error, match=message):
        make(kind, **options)


@pytest.mark.parametrize(
    "kind, x, message",
    [
        ("joint", torch.zeros(2, 9), "x and moe_input_size .* got 9 and 8"),
        ("joint", [], "empty list"),
        ("joint", [torch.zeros(2, 4), torch.zeros(3, 4)], r"x\[1\] and x\[0\] .* batch size"),
        ("permod", [torch.zeros(2, 4)], "number of modalities, got 1 and 2"),
        ("permod", [torch.zeros(2, 4), torch.zeros(2, 5)], r"x\[1\] and a router .* 5 and 4"),
        ("permod", torch.zeros(2, 8), r"x must have shape \[num_modalities, B, D\]"),
    ],
)
def test_bad_inputs(kind, x, message):
    with pytest.raises(ValueError, match=message):
        make(kind)(x)
