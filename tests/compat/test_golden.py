"""The stand-ins, and the modules that they are timed against, give the research code's numbers."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.compat.cases import ORIGINALS, STAND_INS, golden, gradients_by_key, moved
from tests.support.targets import CPU, REFERENCE, TRITON

ENCODER = "tutorial/IrregularTimeEncoder/padded"
# The kernels that must have run on the target's backend, in the backward pass.
KERNELS = {
    "multiTimeAttention": {"attend_backward"},
    "MoE": {"gate_backward", "ffn_backward"},
    "HierarchicalMoE": {"gate_backward", "ffn_backward"},
    "LaplaceGating": {"gate_backward"},
    "SeparatedRouterMoELayer": {"gate_backward", "select_backward", "ffn_backward"},
}


def build(name, families):
    family, class_name, _ = name.split("/")
    module, init = families[family], golden()[name]["init"]
    if class_name in ("MoE", "HierarchicalMoE"):
        return getattr(module, class_name)(module.MoEConfig(**init))
    return getattr(module, class_name)(**init)


def check(layer, case, device="cpu", **overrides):
    args = moved(case["args"], device)
    layer.to(device).train(case["training"])
    torch.manual_seed(case["seed"])
    outputs = tree_leaves(layer(*args, **case["kwargs"] | overrides))[: len(case["outputs"])]
    torch.autograd.backward(outputs, moved(list(case["output_grads"]), device))
    inputs = [x for x in tree_leaves(args) if x.requires_grad]
    gradients = gradients_by_key(layer)
    for name in ("w_gate", "w_noise"):
        for m, weight in enumerate(vars(layer).get(name, [])):
            gradients[f"{name}.{m}"] = weight.grad

    def assert_close(found, expected):
        # Both sides are float32, and some gradients are 0 but for rounding.
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5, check_device=False)

    assert_close(outputs, list(case["outputs"]))
    assert_close([x.grad for x in inputs], list(case["input_grads"]))
    assert_close({key: gradients[key] for key in case["state_grads"]}, dict(case["state_grads"]))


@pytest.fixture
def noise_from_the_cpu(monkeypatch):
    """The golden values were drawn by the CPU's generator."""
    randn = torch.randn
    monkeypatch.setattr(torch, "randn", lambda shape, dtype, device: randn(shape).to(device, dtype))


def stand_in_cases():
    """The interpreter is slow, so by default it gets only one case of each kind of router."""
    quick = ("joint_softmax_clean", "permod_laplace_noisy", "disjoint_gaussian_noisy")
    for name in sorted(golden().keys() - {ENCODER}):
        for target in REFERENCE + CPU + TRITON:
            slow = target in TRITON and "/MoE/" in name and not name.endswith(quick)
            yield pytest.param(name, target, id=f"{name}-{target}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("name, target", list(stand_in_cases()), indirect=["target"])
def test_stand_in(name, target, launches, request):
    layer = build(name, STAND_INS)
    if "Hierarchical" in name:
        with pytest.warns(UserWarning, match="no permod, disjoint or hierarchical routers"):
            layer.load_state_dict(golden()[name]["state"])
    else:
        layer.load_state_dict(golden()[name]["state"])
    if target.device != "cpu":
        request.getfixturevalue("noise_from_the_cpu")
    check(layer, golden()[name], target.device)
    if target.backend != "reference":
        ran = {kernel for kernel, backend in launches if backend == target.backend}
        assert ran >= KERNELS[name.split("/")[1]]
        assert ("balance_backward" in ran) == name.endswith("_noisy")


def test_the_encoder_which_needs_no_kernel_of_ours():
    layer = build(ENCODER, STAND_INS)
    layer.load_state_dict(golden()[ENCODER]["state"])
    check(layer, golden()[ENCODER])


@pytest.mark.parametrize("name", golden())
def test_original(name, monkeypatch):
    layer, case = build(name, ORIGINALS), golden()[name]
    state = dict(case["state"])
    for key in case["state"]:
        holder, _, rest = key.partition(".")
        if holder == "modal_routers":
            layer.add_modal_router(rest.partition(".")[0])
        elif holder in ("w_gate", "w_noise") and rest:
            getattr(layer, holder)[int(rest)].data = state.pop(key)
    layer.load_state_dict(state)
    if case["kwargs"].get("train", True):
        check(layer, case)
    else:  # which it cannot run, but noise of 0 comes to the same
        monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
        check(layer, case, train=True)
