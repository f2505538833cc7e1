"""A tensor without memory for its elements raises, as in nn.Linear, and never reaches a kernel."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusemoe_kernels as fk
from tests.contract.subjects import (
    NAMES,
    SUBJECTS,
    WIDTH,
    floats_of,
    layer,
    modalities,
    tokens,
    weighted_sum,
)
from tests.contract.test_plain_calls import Subclass

OTHERS = [
    layer("MoE-kmeans", tokens, WIDTH, 4, 4, gate="kmeans"),
    layer("MissingModalities", lambda n: (*modalities(n), {"notes": tokens(n)[1]}), NAMES, WIDTH),
]


def each_shrunk(tensors, kept):
    """Leaves one tensor after the other with this fraction of its storage."""
    for tensor in tensors:
        storage = tensor.untyped_storage()
        whole = storage.clone()
        storage.resize_(int(kept * whole.nbytes()))
        try:
            yield
        finally:
            storage.resize_(whole.nbytes()).copy_(whole)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("subject", SUBJECTS + OTHERS, ids=str)
def test_each_weight_and_input(subject, backend):
    module, arguments = subject.make()
    with fk.use_backend(backend):
        module(*arguments)
        for _ in each_shrunk([*module.parameters(), *module.buffers(), *tree_leaves(arguments)], 0):
            with pytest.raises(RuntimeError, match=r"storage|not allocated"):
                module(*arguments)


@pytest.mark.parametrize("kept", [0, 0.9])
def test_a_view_into_a_flat_buffer_in_either_pass(kept):
    flat = torch.randn(100, requires_grad=True)
    x, centroids = torch.randn(5, 8), flat[68:].view(4, 8)
    loss = weighted_sum(floats_of(fk.topk_gate(x, centroids, 2)))
    for _ in each_shrunk([flat], kept):
        for call in (lambda: fk.topk_gate(x, centroids.as_subclass(Subclass), 2), loss.backward):
            with pytest.raises(RuntimeError, match=r"centroids needs 400 bytes .* freed"):
                call()
