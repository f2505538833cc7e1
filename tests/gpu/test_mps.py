"""The references use nothing that Apple's MPS lacks in torch 2.11. No Mac is needed to tell."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusemoe_kernels as fk
from tests.contract.subjects import SUBJECTS, step


class LikeMps(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket is not torch.ops.aten._assert_async
        result = operator(*args, **kwargs or {})
        dtypes = {x.dtype for x in tree_leaves(result) if torch.is_tensor(x)}
        assert torch.float64 not in dtypes, operator
        return result


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_no_step_takes_float64(subject):
    module, arguments = subject.make()
    with fk.use_backend("reference"), LikeMps():
        assert all(x.isfinite().all() for x in step(module, arguments))


class ClaimsMps(torch.Tensor):
    device, is_cpu = torch.device("mps"), False


def test_an_index_out_of_range_raises_without_a_device_assertion():
    indices = torch.tensor([[0], [2]]).as_subclass(ClaimsMps)
    with LikeMps(), pytest.raises(ValueError, match="below num_experts = 2, got 2"):
        fk.reference.route(indices, 2)
