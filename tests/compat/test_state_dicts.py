import copy
import io
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from fusemoe_kernels.compat import tutorial
from tests.compat.cases import (
    KINDS,
    MIXTURES,
    arguments,
    assert_close,
    make,
    original,
    randomize_routers,
    seeded_call,
)

UNSAVED_ROUTERS = ["permod", "disjoint", "hierarchical"]


def nested(*layers):
    return nn.ModuleDict({"blocks": nn.ModuleList(layers)})


def is_router(key):
    return "w_gate" in key or "w_noise" in key


def assert_equal_states(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def without_new_routers(kind, state):
    return {key: x for key, x in state.items() if not (kind in UNSAVED_ROUTERS and is_router(key))}


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_the_originals_keys_and_weights_in_its_order(kind):
    torch.manual_seed(3)
    expected = original(kind).state_dict()
    torch.manual_seed(3)
    found = without_new_routers(kind, make(kind).state_dict())
    assert list(found) == list(expected)
    assert_equal_states(found, expected)


@pytest.mark.filterwarnings("ignore:this checkpoint has no")
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_there_and_back_under_a_prefix(kind, assign):
    source, back = nested(original(kind)), nested(original(kind))
    with torch.device("meta" if assign else "cpu"):
        model = nested(make(kind))
    given = source.state_dict()
    model.load_state_dict(given, assign=assign)
    assert list(given) == list(source.state_dict())
    assert all(type(p) is nn.Parameter and not p.is_meta for p in model.parameters())

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    missing, unexpected = back.load_state_dict(torch.load(file), strict=kind not in UNSAVED_ROUTERS)
    assert not missing and all(is_router(key) for key in unexpected)
    assert_equal_states(back.state_dict(), source.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_our_own_checkpoints_keep_the_routers(kind):
    source, layer, args = randomize_routers(make(kind)), make(kind), arguments(kind)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer.load_state_dict(source.state_dict())
    assert_close(seeded_call(layer, args), seeded_call(source, args), 0)


def test_the_keys_of_the_routers():
    keys = {key for key in make("hierarchical").state_dict() if is_router(key)}
    holders = ["outer", "inner.0", "inner.1", "inner.2"]
    assert keys == {f"{holder}.{name}" for holder in holders for name in ("w_gate", "w_noise")}
    state = make("disjoint").state_dict()
    assert {key: state[key].shape for key in state if is_router(key)} == dict.fromkeys(
        ["w_gate.0", "w_gate.1", "w_noise.0", "w_noise.1"], (4, 3)
    )


def test_a_checkpoint_without_routers_zeroes_them_with_one_warning_for_each_load():
    model = randomize_routers(nested(*map(make, UNSAVED_ROUTERS)))
    state = nested(*map(original, UNSAVED_ROUTERS)).state_dict()
    for _ in range(2):
        with pytest.warns(UserWarning, match="no permod, disjoint or hierarchical") as caught:
            model.load_state_dict(state, strict=True)
        assert len(caught) == 1
    assert not any(x.any() for key, x in model.named_parameters() if is_router(key))


@pytest.mark.parametrize("kind, key", [("joint", "w_gate"), ("permod", "w_noise.1")])
def test_a_router_that_should_be_there_is_missed(kind, key):
    state = make(kind).state_dict()
    del state[key]
    with pytest.raises(RuntimeError, match=f'Missing key.*"{key}"'):
        make(kind).load_state_dict(state)


def test_a_partial_load_changes_only_what_it_names():
    layer = randomize_routers(make("permod"))
    expected = copy.deepcopy(layer.state_dict())
    assert set(layer.load_state_dict({}, strict=False).missing_keys) == set(expected)
    assert_equal_states(layer.state_dict(), expected)

    given = {"experts.4.fc2.bias": torch.ones(7).double(), "w_gate.1": torch.ones(4, 6)}
    result = layer.load_state_dict(given, strict=False)
    assert set(result.missing_keys) == expected.keys() - given.keys()
    assert_equal_states(layer.state_dict(), expected | {k: x.float() for k, x in given.items()})


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("form", ["plain", "under FSDP"])
@pytest.mark.parametrize("kind", [*MIXTURES, "separated"])
def test_format_1_loads_whole(kind, form, assign):
    """The file holds what the stand-ins saved, and gave, while their experts were stacked."""
    saved = torch.load(Path(__file__).parent / "golden" / "format_1.pt")[kind]
    with torch.device("meta" if assign else "cpu"):
        model = nested(make(kind)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.load_state_dict(saved[form], assign=assign)
    assert_equal_states(model.state_dict(), saved["plain"])
    assert_close(model.blocks[0](*saved["args"]), saved["outputs"])
    storages = [x.untyped_storage().data_ptr() for x in model.parameters()]
    assert len(set(storages)) == len(storages)


def test_a_stack_of_another_size_is_reported():
    state = {"experts.fc1.weight": torch.ones(7, 5, 8)} | make("joint").state_dict()
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"experts\.fc1\.weight"'):
        make("joint").load_state_dict(state)


def test_loading_makes_the_routers_that_it_names():
    source = nested(original("separated"))
    model = nested(tutorial.SeparatedRouterMoELayer(8, 4)).double().eval()
    model.load_state_dict(source.state_dict())
    routers = model.blocks[0].modal_routers
    assert list(routers) == ["vitals", "labs"]
    assert routers.labs.expert_embeddings.dtype == torch.float64 and not routers.labs.training
    assert_close(model.state_dict(), source.state_dict(), 0)
