"""FuseMoE with encoders of the user's."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import CHANNELS, small_model, stays, step

SIZES = dict(width=8, depth=1, num_experts=3, num_queries=3, embed_time=4, num_heads=2)


class MeanWord(nn.Module):
    """Of notes that are word ids [B, Lk, words]. It would divide by 0 for a sample with none."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, 8)

    def forward(self, values, times, mask):
        notes = self.words(values).mean(2) * (1 + times[..., None])
        return (notes * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def make():
    images = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(8, 8))
    model = fk.nn.FuseMoE(
        {"notes": MeanWord(), "xray": images, "age": 4}, 2, static=["xray", "age"], **SIZES
    )
    written, taken = torch.rand(5, 4) < 0.6, torch.tensor([True, False, True, True, False])
    written[0] = False
    words = torch.randint(10, (5, 4, 6)).masked_fill(~written[..., None], -1)
    return model, {
        "notes": (words, torch.rand(5, 4).masked_fill(~written, torch.nan), written),
        "xray": (torch.randn(5, 1, 4, 4).masked_fill(~taken.view(5, 1, 1, 1), torch.nan), taken),
        "age": stays()["age"],
    }


def test_what_is_masked_reaches_no_output_and_no_gradient():
    model, inputs = make()
    (outputs, _), grads = step(model, (inputs,))
    assert all(grad.isfinite().all() for grad in grads.values())
    assert grads["encoders.notes.words.weight"].any() and grads["encoders.xray.0.weight"].any()
    for row, name in enumerate(["notes", "xray"]):
        alone = {key: [x[row : row + 1] for x in own] for key, own in inputs.items() if key != name}
        assert_close(model(alone)[0], outputs[row : row + 1])


@pytest.mark.parametrize("name", ["notes", "xray"])
def test_an_absent_modality_gives_its_encoder_gradients_of_0(name):
    model, inputs = make()
    *given, mask = inputs.pop(name)
    result, grads = step(model, (inputs,))
    assert all(not grad.any() for key, grad in grads.items() if f"encoders.{name}" in key)
    assert all(parameter in grads for parameter, _ in model.named_parameters())
    assert_close(model(inputs | {name: (*given, torch.zeros_like(mask))}), result)
    if name == "notes":
        assert_close(model(inputs | {name: (given[0][:, :0], given[1][:, :0], None)}), result)


def test_a_built_in_encoder_given_as_ones_own_computes_the_same():
    model, inputs = small_model(counts=True), (stays(),)
    own = fk.nn.MultiTimeAttention(2, 8, embed_time=4, num_heads=2, num_queries=3, counts=True)
    twin = fk.nn.FuseMoE(CHANNELS | {"labs": own}, 2, static=["age"], counts=True, **SIZES)
    twin.load_state_dict(model.state_dict())
    assert twin.encoders["labs"] is own
    assert_close(step(twin, inputs), step(model, inputs))


def test_it_compiles_as_one_graph():
    model, inputs = make()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for own in (inputs, {"age": inputs["age"]}):
        assert_close(compiled(own), model(own))


def test_errors_name_the_modality():
    model, inputs = make()
    with pytest.raises(ValueError, match=r"inputs\['xray'\]: mask must .* got \[5, 2\]"):
        model(inputs | {"xray": (inputs["xray"][0], torch.ones(5, 2))})
    model.encoders["xray"][2] = nn.Linear(8, 7)
    with pytest.raises(ValueError, match=r"inputs\['xray'\]: .* \[5, 3, 8\], got \[5, 7\]"):
        model(inputs)
