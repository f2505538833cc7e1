import pytest
import torch

import fusemoe_kernels as fk
from tests.nn.cases import CASES, NAMES, WIDTH, moe, tokens


def copy_shuffled(pool, source, target):
    """The same function but for an offset, with its hidden units in another order."""
    order = torch.randperm(pool.hidden)
    with torch.no_grad():
        pool.w1[target], pool.b1[target] = pool.w1[source, order], pool.b1[source, order]
        pool.w2[target] = pool.w2[source][:, order]


def alike(table):
    return [(row["pool"], row["expert"], row["nearest"]) for row in table.where(alike=True).rows]


def test_copies_are_alike_and_a_common_offset_is_not():
    layer, (x, mask) = moe(dropout=0.5), tokens(20, 20)
    copy_shuffled(layer.experts, 1, 3)
    layer.experts.b2.data += 100
    table = fk.monitor.expert_similarity(layer, x, mask)
    assert alike(table) == [("", 1, 3), ("", 3, 1)]
    assert table.rows[1]["experts"][3] == pytest.approx(1, abs=1e-4)
    assert "+100.0%" in str(table)
    assert layer.training


def test_similarity_is_the_correlation_over_real_tokens():
    experts = [torch.nn.Identity(), torch.nn.Tanh(), torch.nn.Threshold(99, 0.1)]
    layer, (x, mask) = fk.nn.MoE(WIDTH, 0, 3, experts=fk.nn.ExpertList(experts)), tokens()
    centred = [(y - y.mean(0)).flatten() for y in (x[mask], x[mask].tanh())]
    expected = [1, float(torch.cosine_similarity(*centred, 0)), 0]
    assert fk.monitor.expert_similarity(layer, x, mask).rows[0]["experts"] == pytest.approx(
        expected, abs=1e-5
    )


def test_each_pool_is_judged_alone():
    layer = fk.nn.MultimodalMoE(NAMES, WIDTH, 7, 3, router="disjoint")
    for source, target in ((0, 3), (6, 8)):
        copy_shuffled(layer.experts, source, target)
    inputs = {"a": torch.randn(90, WIDTH), "c": torch.randn(70, WIDTH)}
    table = fk.monitor.expert_similarity(layer, inputs, max_tokens=50, threshold=0.99)
    assert alike(table) == [("c", 0, 2), ("c", 2, 0)]
    assert {row["pool"] for row in table.rows} == {"a", "c"}


@pytest.mark.parametrize("name", [name for name in CASES if name != "missing"])
def test_every_layer_is_seen(name):
    rows = fk.monitor.expert_similarity(CASES[name].build(), *CASES[name].inputs()).rows
    assert rows and all(row["experts"][row["expert"]] == pytest.approx(1, abs=1e-5) for row in rows)


def test_stand_ins_and_transformers_are_seen():
    mixture = fk.compat.fusemoe.MoE(
        fk.compat.fusemoe.MoEConfig(4, WIDTH, 7, 9, "joint", "laplace", top_k=2)
    )
    mixture.experts[2].load_state_dict(mixture.experts[0].state_dict())
    table = fk.monitor.expert_similarity(mixture, torch.randn(50, WIDTH))
    assert alike(table) == [("", 0, 2), ("", 2, 0)]

    from tests.nn.test_routers import qwen2_moe

    pytest.importorskip("fusemoe_kernels.compat.transformers")
    block, *_ = qwen2_moe(True)
    block.experts.config._experts_implementation = "fusemoe"
    for weight in block.parameters():
        weight.data.normal_()[-1] = weight.data[0]
    table = fk.monitor.expert_similarity(block, torch.randn(1, 200, 16))
    assert alike(table) == [("", 0, 5), ("", 5, 0)]


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="model must call an MoE layer, but this Tanh did not"):
        fk.monitor.expert_similarity(torch.nn.Tanh(), torch.ones(1))
