"""To the tools that users put around a model, a stand-in is the original."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from fusemoe_kernels.compat import accelerate
from tests.compat.cases import (
    arguments,
    assert_close,
    gradients_by_key,
    make,
    original,
    pair,
    randomize_routers,
    seeded_call,
)

POOLS = ["joint", "disjoint", "hierarchical", "separated"]


def fused(launches):
    return any(name in ("ffn_forward", "grouped_product") for name, _ in launches)


def results(layer, args):
    """The outputs, and the gradients of all but the routers."""
    outputs = seeded_call(layer, args)
    outputs[0].backward(torch.randn_like(outputs[0]))
    gradients = [x.flatten() for key, x in gradients_by_key(layer).items() if "w_" not in key]
    return outputs, torch.cat(gradients).float()


@pytest.mark.parametrize("kind", POOLS)
def test_a_swap_keeps_every_module_and_parameter(kind, launches):
    layer = original(kind)
    modules, parameters = dict(layer.named_modules()), dict(layer.named_parameters())
    addresses = [x.data_ptr() for x in parameters.values()]
    assert accelerate(layer).swapped
    assert all(layer.get_submodule(name) is x for name, x in modules.items())
    assert all(layer.get_parameter(name) is x for name, x in parameters.items())
    assert [x.data_ptr() for x in layer.parameters()][: len(addresses)] == addresses
    layer(*arguments(kind))
    assert fused(launches)


def doubled(_, __, output):
    return 2 * output


def replace(holder, name, new):
    setattr(holder, name, new)


def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight)


def for_all(experts, change):
    for expert in experts:
        change(expert)


# name: (what a user does to the experts, whether the kernels still run)
CHANGES = {
    "apply": (lambda pool: pool.apply(initialise), True),
    "new weight": (
        lambda pool: replace(pool[1].fc1, "weight", nn.Parameter(torch.randn(5, 8))),
        True,
    ),
    "tied": (lambda pool: replace(pool, "1", pool[0]), True),
    "frozen": (lambda pool: pool[1].requires_grad_(False), True),
    "gradient hook": (lambda pool: pool[1].fc1.weight.register_hook(torch.neg), True),
    "hook on fc1": (lambda pool: pool[1].fc1.register_forward_hook(doubled), False),
    "hook on an expert": (lambda pool: pool[1].register_forward_hook(doubled), False),
    "hook on an activation": (
        lambda pool: pool[1].activation.register_forward_hook(doubled),
        False,
    ),
    "backward hook": (
        lambda pool: pool[1].fc2.register_full_backward_pre_hook(lambda _, g: (-g[0],)),
        False,
    ),
    "pruned": (lambda pool: prune.l1_unstructured(pool[1].fc2, "weight", 0.5), False),
    "parametrised": (lambda pool: parametrizations.spectral_norm(pool[1].fc1), False),
    "activation": (lambda pool: for_all(pool, lambda e: replace(e, "activation", nn.ELU())), False),
    "no bias": (lambda pool: replace(pool[1].fc2, "bias", None), False),
    "one dropout rate": (lambda pool: replace(pool[1].dropout, "p", 1.0), False),
    "own forward": (lambda pool: replace(pool[1].fc1, "forward", lambda x: x[:, :5]), False),
    "another expert": (lambda pool: replace(pool, "1", nn.Linear(8, 7)), False),
    "wider": (
        lambda pool: [
            replace(pool[1], "fc1", nn.Linear(8, 9)),
            replace(pool[1], "fc2", nn.Linear(9, 7)),
        ],
        False,
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_an_expert_takes_effect(name, launches):
    (change, still_fused), args = CHANGES[name], (torch.randn(30, 8, requires_grad=True),)
    layers = pair("joint", gating="softmax")
    for layer in layers:
        torch.manual_seed(2)
        change(layer.experts)
    expected, found = (results(layer, args) for layer in layers)
    assert_close(found, expected)
    assert fused(launches) == still_fused


@pytest.mark.parametrize("kind", [*POOLS, "encoder"])
def test_called_modules_give_what_the_fused_ones_do(kind):
    layer, args, calls = randomize_routers(make(kind)), arguments(kind), []
    if kind == "encoder":
        args[2][0] = False
    watched = copy.deepcopy(layer)
    linear = next(part for part in watched.modules() if isinstance(part, nn.Linear))
    linear.register_forward_hook(lambda *_: calls.append(1))
    assert_close(results(watched, args), results(layer, args))
    assert calls


def test_the_tutorials_gelu_may_be_set_to_its_tanh_form():
    layers, args = pair("separated"), arguments("separated")
    for layer in layers:
        for expert in layer.experts:
            expert[1].approximate = "tanh"
    assert_close(*(layer(*args) for layer in layers), 1e-6)


@pytest.mark.parametrize("kind", POOLS)
def test_functional_call(kind, launches):
    layer, other, args = make(kind), randomize_routers(make(kind)), arguments(kind)
    given = dict(other.named_parameters())
    found = seeded_call(lambda *x: torch.func.functional_call(layer, given, x), args)
    assert fused(launches)
    expected = seeded_call(other, args)
    assert_close(found, expected, 0)
    gradients = [torch.autograd.grad(y[0].sum(), list(given.values())) for y in (found, expected)]
    assert_close(*gradients, 0)


def test_torch_func_grad():
    (old, new), args = pair("separated"), arguments("separated")
    found = torch.func.grad(lambda given: torch.func.functional_call(new, given, args).sum())(
        dict(new.named_parameters())
    )
    old(*args).sum().backward()
    assert_close(found, gradients_by_key(old))


@pytest.mark.parametrize("kind", POOLS)
def test_accelerate_and_safetensors_save_every_tensor(kind, tmp_path):
    from accelerate import Accelerator, load_checkpoint_in_model
    from safetensors.torch import load_file, load_model, save_model

    source = randomize_routers(make(kind))
    expected = source.state_dict()
    Accelerator(cpu=True).save_model(source, tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == expected.keys()
    load_checkpoint_in_model(first := make(kind), str(tmp_path))
    save_model(first, tmp_path / "again.safetensors")
    load_model(second := make(kind), tmp_path / "again.safetensors")
    torch.testing.assert_close(second.state_dict(), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def pretrained():
    """A class of transformers model around a mixture."""
    from transformers import PretrainedConfig, PreTrainedModel

    class Config(PretrainedConfig):
        model_type = "a mixture"

    class Model(PreTrainedModel):
        config_class = Config

        def __init__(self, config, build=make):
            super().__init__(config)
            self.moe = build(config.kind)
            self.post_init()

    return lambda kind, build=make: Model(Config(kind=kind), build)


@pytest.mark.parametrize("kind", POOLS)
def test_save_pretrained_and_from_pretrained(kind, pretrained, tmp_path, launches):
    source, args = randomize_routers(pretrained(kind)).eval(), arguments(kind)
    source.save_pretrained(tmp_path)
    loaded = type(source).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), source.state_dict(), rtol=0, atol=0)
    found = loaded.moe(*args)
    assert fused(launches)
    assert_close(found, source.moe(*args), 0)


@pytest.mark.parametrize("kind", ["permod", "hierarchical"])
@pytest.mark.parametrize("way", ["imported", "accelerated before", "accelerated after"])
def test_from_pretrained_on_the_originals_checkpoint_gives_routers_of_0(
    kind, way, pretrained, tmp_path
):
    def accelerated(kind):
        layer = original(kind)
        assert accelerate(layer).swapped
        return layer

    source = pretrained(kind, original)
    source.save_pretrained(tmp_path)
    build = {"imported": make, "accelerated before": accelerated}.get(way, original)
    loaded = type(source).from_pretrained(tmp_path, build)
    accelerate(loaded)
    routers = [x for key, x in loaded.named_parameters() if "w_" in key]
    assert routers and all(type(x) is nn.Parameter and not x.any() for x in routers)
    assert seeded_call(loaded.moe, arguments(kind))[0].isfinite().all()


@pytest.mark.parametrize(
    "kind, target",
    [("disjoint", r".*\.fc1"), ("separated", r"experts\.1\.0"), ("encoder", r"time_embeddings\.1")],
)
def test_lora_trains_saves_and_merges(kind, target, tmp_path, launches):
    from peft import LoraConfig, PeftModel, get_peft_model

    def adapted(layer):
        torch.manual_seed(2)
        return get_peft_model(
            layer, LoraConfig(r=2, target_modules=target, init_lora_weights=False)
        )

    (old, new), args = pair(kind), arguments(kind, 30)
    base, old, new = copy.deepcopy(new), adapted(old), adapted(new)
    expected = results(old, args)
    assert_close(results(new, args), expected)
    assert expected[1].any() and not torch.allclose(seeded_call(base, args)[0], expected[0][0])

    new.save_pretrained(tmp_path)
    merged = PeftModel.from_pretrained(base, tmp_path).merge_and_unload().train()
    launches.clear()
    assert_close(seeded_call(merged, args), expected[0])
    assert fused(launches) or kind == "encoder"
