"""The transformers backend under that library's own expert parallelism and FSDP."""

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels.accuracy import relative_error
from tests.compat.test_transformers import tiny
from tests.distributed.worlds import on_ranks

EXPERT_PARALLEL = {"tp_size": 2, "ep_size": 2}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("sharding", [EXPERT_PARALLEL, {"fsdp_size": 2}], ids=["experts", "fsdp"])
@on_ranks(2)
def test_a_sharded_model_matches_the_whole_one(family, sharding, tmp_path):
    from transformers.distributed import DistributedConfig

    torch.manual_seed(0)
    whole, tokens = tiny(family, "eager"), torch.randint(2, 64, (2, 9))
    whole.save_pretrained(tmp_path)  # which only rank 0 does
    torch.distributed.barrier()
    model = type(whole).from_pretrained(tmp_path, distributed_config=DistributedConfig(**sharding))
    assert len(fk.accelerate(model).swapped) == 2

    # Without gradients, a rank is given the index "no expert" for the other's choices.
    with torch.no_grad(), fk.monitor.record(model) as recording:
        assert relative_error(model(tokens).logits, whole(tokens).logits) <= 1e-5
    assert "mlp.experts" in str(recording.usage())
    for own in (model, whole):
        own.train()(tokens, labels=tokens).loss.backward()
    for name, expected in whole.named_parameters():
        if ".experts." in name:
            found = model.get_parameter(name).grad.full_tensor()
            assert relative_error(found, expected.grad) <= 1e-5, name
