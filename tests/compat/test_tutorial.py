import pytest
import torch

from fixtures.originals import tutorial as original_tutorial
from fusemoe_kernels.compat import tutorial
from tests.compat.cases import CONFIGS, arguments, assert_close, make, modal_data, pair


def with_gradients(layer, output):
    generator = torch.Generator().manual_seed(0)
    fed_back = torch.randn(output.shape, generator=generator)
    return output, torch.autograd.grad(output, list(layer.parameters()), fed_back)


def test_a_missing_router_is_made_with_a_warning():
    layer = tutorial.SeparatedRouterMoELayer(8, 4)
    with torch.inference_mode(), pytest.warns(UserWarning, match="add_modal_router.'ecg'."):
        first = layer({"ecg": torch.ones(2, 3, 8)})
    again = layer({"ecg": torch.ones(2, 3, 8)})
    again.sum().backward()
    assert torch.equal(first, again) and layer.modal_routers.ecg.expert_embeddings.grad.any()


def test_routers_with_their_own_settings_or_class_are_called_one_by_one():
    old, new = pair("separated")
    for layer in (old, new):
        layer.modal_routers.labs.temperature, layer.modal_routers.labs.use_l2 = 3.0, True
    args = arguments("separated")
    assert_close(new(*args), old(*args))
    new.modal_routers["vitals"] = old.modal_routers.vitals
    assert_close(new(*args), old(*args))


def test_a_hook_on_a_router_runs():
    old, new = pair("separated")
    for layer in (old, new):
        layer.modal_routers.labs.register_forward_hook(lambda _, args, gates: gates.flip(1))
    args = arguments("separated")
    assert_close(new(*args), old(*args))


@pytest.mark.parametrize("lengths", [(3, 3), (3, 5)])
def test_load_balancing_loss(lengths):
    old, new = pair("separated")
    inputs = {"vitals": torch.randn(2, lengths[0], 8), "labs": torch.randn(2, lengths[1], 8)}
    found = tutorial.load_balancing_loss(inputs, new.modal_routers, 4)
    expected = original_tutorial.load_balancing_loss(inputs, old.modal_routers, 4)
    assert_close(
        with_gradients(new.modal_routers, found), with_gradients(old.modal_routers, expected)
    )
    assert tutorial.load_balancing_loss({"labs": torch.zeros(0, 3, 8)}, new.modal_routers, 4) == 0


def test_topk_routing_with_capacity():
    gates = torch.tensor([[0.3, 0.6, 0.1], [0.7, 0.2, 0.1], [0.5, 0.1, 0.4], [0.8, 0.2, 0.0]])
    schedule, values = tutorial.topk_routing_with_capacity(gates.requires_grad_(), 2)
    assert schedule.dtype == torch.bool and values.requires_grad
    assert schedule.tolist() == [[0, 1, 0], [1, 1, 0], [1, 0, 1], [0, 0, 0]]
    assert torch.equal(values, gates.topk(2).values)


def test_the_encoder_ignores_padding_and_survives_an_empty_sample():
    old, new = pair("encoder")
    values, times, mask = arguments("encoder")
    mask[0] = False
    assert old(values, times, mask).isnan().any()
    output, gradients = with_gradients(new, new(values, times, mask))
    assert_close(output[1:], old(values[1:], times[1:], mask[1:]))
    assert_close(output[0], new.output_proj(new.attn.out_proj.bias).expand(16, 5))
    assert all(gradient.isfinite().all() for gradient in gradients)
    values[~mask], times[~mask] = torch.nan, torch.nan
    assert_close(with_gradients(new, new(values, times, mask.float())), (output, gradients), 0)
    assert_close(new(values[:1, :0], times[:1, :0], mask[:1, :0]), output[:1])


def test_an_absent_modality_gets_its_embedding_whatever_it_holds():
    old = original_tutorial.FuseMoEForClassification(CONFIGS, 8, 3).multimodal_encoder
    new = tutorial.FuseMoEForClassification(CONFIGS, 8, 3).multimodal_encoder
    new.load_state_dict(old.state_dict())
    data = modal_data()
    expected = old(data)
    for values, _, _, is_present in data.values():
        values[~is_present] = torch.nan
    found = new(data)
    assert_close(found, expected)
    assert torch.equal(found["labs"][0], new.missing_embedding["labs"][0].expand(16, 8))
    gradients = with_gradients(new, sum(found.values()))[1]
    assert all(gradient.isfinite().all() for gradient in gradients)
    with pytest.raises(ValueError, match=r"modal_data must have .*'labs'\], got \['vitals'\]"):
        new({"vitals": data["vitals"]})


def test_the_classifier_runs_and_trains_its_mixture_layers():
    model, data = tutorial.FuseMoEForClassification(CONFIGS, 16, 3, 5).eval(), modal_data()
    logits, gates = model(data, return_gates=True)
    assert logits.shape == (6, 5) and torch.equal(logits, model(data))
    assert [{name: x.shape for name, x in layer.items()} for layer in gates] == [
        dict.fromkeys(CONFIGS, (6, 16, 3))
    ] * 4
    assert_close(gates[3]["labs"].sum(2), torch.ones(6, 16))
    assert all(gradient.any() for gradient in with_gradients(model.moe_layers, logits)[1])


def test_the_classifier_loads_the_originals_checkpoint_and_adds_only_the_mixtures():
    old = original_tutorial.FuseMoEForClassification(CONFIGS, 16, 3).eval()
    new, data = tutorial.FuseMoEForClassification(CONFIGS, 16, 3).eval(), modal_data()
    with pytest.warns(UserWarning, match="never ran its MoE layers"):
        new.load_state_dict(old.state_dict())
    assert not torch.allclose(new(data), old(data))
    for layer in new.moe_layers:
        for parameter in (p for expert in layer.experts for p in expert[2].parameters()):
            torch.nn.init.zeros_(parameter)
    assert_close(new(data), old(data))


@pytest.mark.parametrize(
    "inputs, error, message",
    [
        ({}, ValueError, "at least one modality"),
        ([torch.zeros(2, 3, 8)], TypeError, "must be a dict, got list"),
        ({"labs": torch.zeros(2, 8)}, ValueError, r"\['labs'\] must have shape \[B, L, D\]"),
        ({"labs": torch.zeros(2, 3, 7)}, ValueError, "width, got 7 and 8"),
        ({"labs": torch.zeros(2, 3, 8), "vitals": torch.zeros(2, 4, 8)}, ValueError, "same shape"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        make("separated")(inputs)
