"""The layers under torch.compile and torch.export. Neither allows a read from the device."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.nn.cases import CASES, step


def cases(*quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in CASES]


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "eager") for name in ("disjoint", "kmeans", "model")]
    + [pytest.param(name, "aot_eager", marks=pytest.mark.slow) for name in CASES],
)
def test_one_graph_serves_all_sizes(name, backend):
    torch.compiler.reset()
    layer = CASES[name].build()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sizes, stance in (((11, 15), "default"), ((13, 19), "fail_on_recompile")):
        inputs = CASES[name].inputs(*sizes)
        with torch.compiler.set_stance(stance):
            found = step(layer, inputs, compiled)
        assert_close(found, step(layer, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", cases("mlp"))
def test_export_with_dynamic_batch_and_length(name):
    layer, inputs = CASES[name].build().eval(), CASES[name].inputs(11, 9)

    def dynamic(x):
        return {axis: torch.export.Dim.AUTO for axis, size in enumerate(x.shape) if size >= 9}

    program = torch.export.export(layer, inputs, dynamic_shapes=tree_map(dynamic, inputs)).module()
    for sizes in ((7, 19), (3, 2), (1, 1)):
        inputs = CASES[name].inputs(*sizes)
        assert_close(program(*inputs), layer(*inputs), rtol=1e-4, atol=1e-5)


def test_unequal_modalities_compile_with_static_shapes():
    torch.compiler.reset()
    layer, inputs = CASES["mlp"].build().eval(), CASES["mlp"].inputs()
    assert_close(torch.compile(layer, fullgraph=True, backend="eager")(*inputs), layer(*inputs))
