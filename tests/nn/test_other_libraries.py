"""The layers inside transformers, accelerate, peft and Opacus, which are slow to import."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import CASES, CHANNELS, WIDTH, moe, own_experts, small_model, stays, total
from tests.nn.test_names import without_names
from tests.nn.test_running_buffers import moved_by

pytestmark = pytest.mark.slow


def assert_trains_alike(found, expected):
    inputs = stays()
    for model in (found, expected):
        total(model.train()(inputs)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize("format_1", [False, True])
def test_from_pretrained(format_1, tmp_path):
    import transformers

    class Config(transformers.PretrainedConfig):
        reverse = False

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            channels = dict(reversed(CHANNELS.items())) if config.reverse else CHANNELS
            self.net = fk.nn.FuseMoE(channels, 2, static=["age"], width=8, gate="kmeans")
            self.post_init()

    saved = Model(Config())
    state = saved.state_dict()
    saved.save_pretrained(tmp_path, state_dict=without_names(state) if format_1 else state)
    loaded = Model.from_pretrained(tmp_path)
    assert dict(loaded.named_buffers()).keys() == dict(saved.named_buffers()).keys()
    narrow = Model.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(list(narrow.buffers()), list(saved.buffers()), rtol=0, atol=0)
    assert_trains_alike(loaded.net, saved.net)
    if not format_1:
        with pytest.raises(RuntimeError, match="in that order"):
            Model.from_pretrained(tmp_path, config=Config(reverse=True))


def test_accelerates_loading_from_the_meta_device(tmp_path):
    import accelerate

    saved = small_model(gate="kmeans")
    torch.save(saved.state_dict(), tmp_path / "weights.bin")
    with accelerate.init_empty_weights(include_buffers=True):
        loaded = small_model(gate="kmeans")
    accelerate.load_checkpoint_and_dispatch(loaded, str(tmp_path / "weights.bin"), {"": "cpu"})
    assert_trains_alike(loaded, saved)


@pytest.mark.parametrize(
    ("experts", "targets"),
    [
        (lambda: None, {"target_modules": "0"}),
        (own_experts, {"target_modules": ["experts.0", "experts.2"]}),
        (lambda: None, {"target_modules": [], "target_parameters": ["experts.w1"]}),
    ],
)
def test_lora_leaves_the_centroids_where_they_were(experts, targets):
    import peft

    layer = moe(gate="kmeans", experts=experts())
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), layer)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, **targets))
    for own in (adapted, copy.deepcopy(adapted)):
        total(own(torch.randn(9, WIDTH))).backward()
        assert moved_by(torch.optim.SGD(own.parameters()).step, own) == {False}


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_is_refused_but_for_the_head():
    import opacus

    for case in CASES.values():
        # Opacus itself refuses a gate with a selection bias, which is a buffer.
        with pytest.raises(NotImplementedError, match=r"Opacus cannot .* Freeze it|has buffers"):
            opacus.GradSampleModule(case.build(), strict=False)(*case.inputs())
    with pytest.raises(NotImplementedError, match="in MultiTimeAttention"):
        opacus.GradSampleModule(fk.nn.MultiTimeAttention(3, 4))(*stays()["vitals"])

    model, inputs = small_model().requires_grad_(False), stays()
    model.head.requires_grad_(True)
    opacus.GradSampleModule(model, loss_reduction="sum")(inputs)[0].sum().backward()
    features = model.encode(inputs)[0]
    assert_close(model.head.weight.grad_sample, features[:, None].expand(-1, 2, -1))
