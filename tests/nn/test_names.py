"""Weights stacked by modality or task load only where their names and order are the same."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.testing import assert_close

import fusemoe_kernels as fk

SIZES = dict(width=4, depth=1, num_experts=2, num_queries=2, embed_time=2, num_heads=1)
STACKED = {
    "model": lambda names, **options: fk.nn.FuseMoE(dict.fromkeys(names, 2), 1, **SIZES, **options),
    "joint_model": lambda names: STACKED["model"](names, router="joint"),
    "permod": lambda names: fk.nn.MultimodalMoE(names, 4, 4, 2),
    "disjoint": lambda names: by_name(names, router="disjoint"),
    "tasks": lambda names: fk.nn.MultiTaskMoE(names, 4, 4, 2),
    "dense": lambda names: fk.nn.DenseFusion(names, 4, 4),
    "missing": lambda names: fk.nn.MissingModalities(names, 4),
}
SAVED, SWAPPED = ["v", "é"], ["é", "v"]


def by_name(names, **options):
    gates = {name: fk.nn.Gate(4, 2) for name in names}
    return fk.nn.MultimodalMoE(names, 4, 4, 2, gate=gates, **options)


def without_names(state):
    return {key: value for key, value in state.items() if not key.endswith("_extra_state")}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", STACKED)
def test_another_order_or_other_names_are_refused_before_anything_changes(kind, strict):
    saved = torch.nn.Sequential(STACKED[kind](SAVED)).bfloat16().state_dict()
    saved = safetensors.torch.load(safetensors.torch.save(saved))
    for names in (SWAPPED, ["v", "x"]):
        layer = torch.nn.Sequential(STACKED[kind](names))
        before = {key: value.clone() for key, value in layer.state_dict().items()}
        with pytest.raises(RuntimeError, match=r"saved for \w+ \['v', 'é'\].* in that order"):
            layer.load_state_dict(saved, strict=strict)
        assert_close(dict(layer.state_dict()), before)
    layer = torch.nn.Sequential(STACKED[kind](SAVED)).bfloat16()
    layer.load_state_dict(saved, strict=strict)
    assert_close(dict(layer.state_dict()), saved)


def test_the_order_of_the_poolings_counts_too():
    saved = STACKED["model"](SAVED, pooling="last+mean").state_dict()
    with pytest.raises(RuntimeError, match=r"saved for pooling \['last', 'mean'\]"):
        STACKED["model"](SAVED).load_state_dict(saved)


@pytest.mark.parametrize(
    "build", [by_name, lambda names: fk.nn.MultimodalMoE(names, 4, 4, 2, router="joint")]
)
def test_a_layer_that_stacks_nothing_loads_in_any_order(build):
    saved, layer = build(SAVED), build(SWAPPED)
    layer.load_state_dict(saved.state_dict())
    inputs = {name: torch.randn(3, 4) for name in SAVED}
    assert_close(layer(inputs), saved(inputs))


def test_format_1_is_judged_by_its_keys_unless_they_were_sorted():
    saved = without_names(STACKED["model"](SWAPPED).state_dict())
    with pytest.raises(RuntimeError, match=r"saved for modalities \['é', 'v'\]"):
        STACKED["model"](SAVED).load_state_dict(saved)
    for state in (saved, dict(sorted(saved.items()))):
        model = STACKED["model"](SWAPPED)
        model.load_state_dict(state)
        assert_close(without_names(model.state_dict()), saved)


def test_names_survive_an_average_of_checkpoints():
    first, second = (STACKED["model"](SAVED).state_dict() for _ in range(2))
    mean = {key: 0.999 * first[key] + 0.001 * second[key] for key in first}
    STACKED["model"](SAVED).load_state_dict(mean)
    with pytest.raises(RuntimeError, match="names are damaged"):
        STACKED["model"](SAVED).load_state_dict({key: 0 * first[key] for key in first})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loaded_in_place(tmp_path):
    saved = STACKED["model"](SAVED).state_dict()
    dcp.save(saved, checkpoint_id=tmp_path / "new")
    dcp.save(without_names(saved), checkpoint_id=tmp_path / "format 1")
    with pytest.raises(dcp.CheckpointException, match="_extra_state"):
        dcp.load(STACKED["model"](SWAPPED).state_dict(), checkpoint_id=tmp_path / "new")
    for folder, partial in (("new", False), ("format 1", True)):
        model, planner = STACKED["model"](SAVED), dcp.DefaultLoadPlanner(allow_partial_load=partial)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / folder, planner=planner)
        assert_close(model.state_dict(), saved)
