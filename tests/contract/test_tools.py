"""Hooks, FLOP counters and quantisation see what they would see on the reference."""

import pytest
import torch
from torch.nn.modules import module as hooks
from torch.utils.flop_counter import FlopCounterMode

import fusemoe_kernels as fk
from tests.contract.subjects import MODEL, SUBJECTS, assert_close, step


def flops(module, arguments):
    with FlopCounterMode(display=False) as counter:
        step(module, arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_flops_of_a_step(subject, launches):
    module, arguments = subject.make()
    found = flops(module, arguments)
    assert launches
    with fk.use_backend("reference"):
        assert found == flops(module, arguments)


def test_flops_of_the_experts():
    with FlopCounterMode(display=False) as counter:
        fk.nn.MoE(64, 128, 8, 2)(torch.randn(256, 64))
    assert counter.get_total_flops() == 2 * (256 * 2) * 2 * (64 * 128)


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_a_global_hook_sees_every_submodule(kind):
    model, arguments = MODEL.make()
    expected, seen = step(model.eval(), arguments), set()
    with getattr(hooks, f"register_module_{kind}_hook")(lambda module, *_: seen.add(module)):
        assert_close(step(model, arguments), expected)
    kinds = torch.nn.Linear | torch.nn.LayerNorm | fk.nn.MissingModalities
    assert seen >= {module for module in model.modules() if isinstance(module, kinds)}


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("absent", ["age", "vitals"])
def test_dynamic_quantisation(absent):
    model, (inputs,) = MODEL.make()
    del inputs[absent]
    quantised = torch.ao.quantization.quantize_dynamic(model.eval(), dtype=torch.float16)
    assert not any(type(module) is torch.nn.Linear for module in quantised.modules())
    with torch.no_grad():
        assert_close([quantised(inputs)[0]], [model(inputs)[0]], tolerance=2e-3)
