"""NumPy's scalars, as tables and sweeps give them, do what Python's do throughout the API."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import fusemoe_kernels as fk
from fusemoe_kernels.compat import fusemoe, mtan, tutorial
from fusemoe_kernels.runtime.checks import check_int, check_number, to_python

# The narrowest types, in which arithmetic on a value that was not converted overflows.
NUMPY = {int: np.int8, float: np.float32, bool: np.bool_, str: np.str_}


def as_numpy(arguments):
    return tree_map(lambda x: NUMPY[type(x)](x) if type(x) in NUMPY else x, arguments)


def call(function, *arguments, **keywords):
    return pytest.param(function, arguments, keywords, id=function.__name__)


def on_both(function, arguments, keywords):
    for own_arguments, own_keywords in ((arguments, keywords), as_numpy((arguments, keywords))):
        torch.manual_seed(0)
        yield function(*own_arguments, **own_keywords)


def research_moe(*arguments, **keywords):
    return fusemoe.MoE(fusemoe.MoEConfig(*arguments, **keywords))


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


X, LOGITS = random(100, 6), random(100, 4)
GATING = fk.reference.topk_select(LOGITS, 2)
PLAN = fk.reference.route(GATING.indices, 4)
WEIGHTS = random(4, 5, 6), None, random(4, 6, 5), None
SERIES = random(1, 1, 3, 4), random(1, 1, 5, 4), random(1, 5, 2)
ROUTED = dict(capacity_factor=1.1, dropout=0.1, explore=0.1, noisy=True, balance={"cv2": 0.3})


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    ("function", "arguments", "keywords"),
    [
        call(fk.expert_capacity, 100, 10, 2, 1.1),
        call(fk.topk_gate, X, X[:4], 2, kind="gaussian", temperature=0.3),
        call(fk.topk_select, LOGITS, 2, normalize="all"),
        call(fk.balance_loss, GATING, "cv2", groups=2, coef=0.3),
        call(fk.route, GATING.indices, 4, capacity=40, padded=True),
        call(fk.expert_ffn, X, GATING.weights, PLAN, *WEIGHTS, activation="relu", dropout_p=0.3),
        call(fk.mtand_attention, *SERIES, scale=0.3, dropout_p=0.3, empty="mean"),
        call(tutorial.topk_routing_with_capacity, LOGITS, 40, 2),
    ],
)
def test_operations(function, arguments, keywords, backend):
    with fk.use_backend(backend):
        assert_close(*on_both(function, arguments, keywords), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "arguments", "keywords"),
    [
        call(fk.nn.FuseMoE, {"a": 2, "b": 3}, 1, static=["b"], width=64, depth=1, **ROUTED),
        call(fk.nn.MultiTimeAttention, 64, 4, time_range=(0.1, 48), counts=True, dropout=0.1),
        call(fk.nn.MoE, 6, 64, 4, 2, activation="swiglu", **ROUTED),
        call(fk.nn.HierarchicalMoE, 6, 7, (16, 8), (1, 2), **ROUTED),
        call(fk.nn.MultimodalMoE, ["a", "b"], 6, 7, 64, router="disjoint", **ROUTED),
        call(fk.nn.MultiTaskMoE, ["a", "b"], 6, 7, 4, **ROUTED),
        call(fk.nn.DenseFusion, ["a", "b"], 64, 7, temperature=0.3, balance_coef=0.1),
        call(fk.nn.MissingModalities, ["a", "b"], 6, dropout=0.1, penalty=0.1),
        call(fk.nn.Experts, 6, 64, 4, activation="swiglu", dropout=0.1),
        call(fk.nn.SharedLayerExperts, 6, 7, 4, out_features=3),
        call(fk.nn.Gate, 6, 4, 2, kind="softmax", temperature=0.3, routers=2),
        call(fk.nn.MLPGate, 6, 4, hidden=5, explore=0.1),
        call(fk.nn.AttentionGate, 6, 4, num_heads=8, head_dim=16),
        call(fk.nn.KMeansGate, 6, 4, momentum=0.3),
        call(research_moe, 4, 6, 7, 6, "joint", top_k=2, dropout=0.2),
        call(fusemoe.multiTimeAttention, 64, 4, 16, 2),
        call(mtan.multiTimeAttention, 64, 4, 16, 2),
        call(tutorial.IrregularTimeEncoder, 3, 64, 8),
        call(tutorial.LaplaceGating, 6, 4, 0.3, True),
        call(tutorial.SeparatedRouterMoELayer, 64, 4, 1.1, 2),
        call(tutorial.FuseMoEForClassification, {"a": {"input_dim": 3}}, 64, 2, 2),
    ],
)
def test_layers_keep_python_values(function, arguments, keywords):
    expected, found = on_both(function, arguments, keywords)
    assert repr(found) == repr(expected)
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    for module in found.modules():
        for name, value in vars(module).items():
            assert not any(isinstance(leaf, np.generic) for leaf in tree_leaves(value)), name


def test_arrays_serve_as_lists():
    names, time_range = np.array(["a", "b"]), np.array([0.0, 48.0])
    model = fk.nn.FuseMoE(
        dict(zip(names, np.array([2, 3]), strict=True)), 1, static=names[1:], time_range=time_range
    )
    assert "{'a': 2, 'b': 3}, static=('b',)" in repr(model)
    assert "time_range=(0.0, 48.0)" in repr(model)


def test_what_is_refused_in_python_is_refused_in_numpy():
    assert to_python(np.float32(1_700_000_128)) == 1_700_000_128
    for wrong in (np.True_, np.float32(2), np.str_("2")):
        with pytest.raises(TypeError, match="k must be an int"):
            check_int("k", wrong)
    with pytest.raises(ValueError, match="p must be finite"):
        check_number("p", np.float32("nan"))
