"""What torch expects of any nn.Module."""

import copy
import io
import pickle

import pytest
import torch

from tests.contract.subjects import LAYERS, SUBJECTS, assert_same_bits, floats_of, map_tensors, step


def through_state_dict(module, fresh):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))
    return fresh


@pytest.mark.parametrize("subject", LAYERS, ids=str)
def test_copies_after_a_step(subject):
    module, arguments = subject.make()
    expected = step(module, arguments)
    for twin in (
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        copy.deepcopy(module).double().float(),
        through_state_dict(module, subject.build()),
        through_state_dict(module, subject.build(device="meta").to_empty(device="cpu")),
    ):
        assert_same_bits(step(twin, arguments), expected)


@pytest.mark.parametrize("subject", LAYERS, ids=str)
def test_construction_on_the_meta_device(subject):
    with torch.device("meta"):
        module = subject.build()
    assert all(x.is_meta for x in module.state_dict().values())
    module.to_empty(device="cpu")  # NaN, until every parameter is reset
    for part in module.modules():
        if hasattr(part, "reset_parameters"):
            part.reset_parameters()
    assert all(x.isfinite().all() for x in step(module, subject.arguments(9)))


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
def test_shapes_on_the_meta_device(subject):
    module, arguments = subject.make()
    expected = [(x.shape, x.dtype) for x in floats_of(module(*arguments))]
    found = floats_of(module.to("meta")(*map_tensors(lambda x: x.to("meta"), arguments)))
    assert [(x.shape, x.dtype) for x in found] == expected


@pytest.mark.parametrize("subject", LAYERS, ids=str)
def test_the_dtype_argument(subject, dtype):
    module = subject.build(dtype=dtype)
    assert {parameter.dtype for parameter in module.parameters()} == {dtype}
    assert all(x.isfinite().all() for x in step(module, subject.arguments(9, dtype=dtype)))


@pytest.mark.parametrize("subject", LAYERS, ids=str)
def test_eval_draws_no_random_numbers_and_keeps_nothing(subject):
    module, arguments = subject.make()
    module(*arguments)
    before = torch.get_rng_state()
    module.eval()(*arguments)
    assert torch.equal(torch.get_rng_state(), before)
    assert not [v for part in module.modules() for v in vars(part).values() if torch.is_tensor(v)]
