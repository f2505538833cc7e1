import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fusemoe_kernels as fk
from tests.nn.cases import CASES, WIDTH, FixedGate, moe, multimodal, small_model, stays, step


def preferring(*experts):
    """Tokens that a FixedGate sends to these experts."""
    return 30 * F.one_hot(torch.tensor(experts), WIDTH).float()


def recorded(model, *calls):
    with fk.monitor.record(model) as recording:
        for inputs in calls:
            model(*inputs)
    return recording


def test_usage_counts_choices_and_drops_but_no_padding():
    layer = moe(top_k=1, gate=FixedGate(4, 1), capacity_factor=1)
    masked = preferring(0, 0, 0, 0, 1, 3), torch.tensor([1, 1, 1, 1, 1, 0])
    recording = recorded(layer, masked, (preferring(2),))
    layer(*masked)  # after the block
    row = dict(layer="MoE", modality="", tokens=6, dropped=2 / 6, experts=[0.5, 0.25, 0.25, 0])
    assert recording.usage().rows == recording.usage("weight").rows == [row]
    assert str(recording).splitlines()[1:] == [
        "layer  tokens  dropped     e0     e1     e2    e3",
        "MoE         6    33.3%  50.0%  25.0%  25.0%  0.0%",
        "MoE: expert 3 is idle, with 0.0% of the tokens and 0.0% of the weight",
    ]


@pytest.mark.parametrize("name", [name for name in CASES if name != "missing"])
def test_every_layer_is_recorded_and_undisturbed(name):
    layer, inputs = CASES[name].build(), CASES[name].inputs()
    expected = step(layer, inputs)
    with fk.monitor.record(layer) as recording:
        assert_close(step(layer, inputs), expected, rtol=0, atol=0)
    rows = [row for row in recording.usage().rows if row["tokens"]]
    rows += recording.by_class([0, 1, 1, 0, 1]).rows
    assert rows and all(sum(row["experts"]) == pytest.approx(1) for row in rows)


def test_recording_reads_nothing_back():
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
                *op.tags
            }
            return op(*args, **kwargs or {})

    model = small_model(router="disjoint", capacity_factor=1.0)
    inputs = stays()
    with Reads():
        recording = recorded(model, (inputs,))
    assert [row["tokens"] for row in recording.usage().rows] == [15] * 3


def test_recomputation_other_models_and_compiled_graphs():
    model, other, inputs = small_model(checkpoint=True), small_model(), stays()
    with fk.monitor.record(model) as recording:
        step(model, (inputs,))
        other(inputs)
    assert [row["tokens"] for row in recording.usage().rows] == [15] * 3

    compiled, x = torch.compile(torch.nn.Sequential(moe()), backend="eager"), torch.randn(7, WIDTH)
    compiled(x)
    [row] = recorded(compiled, (x,), (x,)).usage().rows
    assert (row["layer"], row["tokens"]) == ("0", 14)


def test_collapsed_and_idle_experts_are_named():
    def problems(x, k=1):
        recording = recorded(moe(top_k=k, gate=FixedGate(4, k), capacity_factor=1), (x,))
        return [(problem.kind, problem.expert) for problem in recording.problems()]

    assert problems(preferring(0, 1, 2, 3)) == problems(preferring(0, 1, 2, 3), k=4) == []
    # The capacity evens out what is served, and must not hide this.
    assert problems(preferring(*[2] * 18, 0, 1)) == [("collapsed", 2), ("idle", 3)]
    assert ("collapsed", 1) in problems(preferring(1, 1), k=4)


@pytest.mark.parametrize("router", ["permod", "disjoint"])
def test_problems_are_judged_for_each_pool(router):
    layer = multimodal(router=router, top_k=1, gate={name: FixedGate(4, 1) for name in "abc"})
    recording = recorded(layer, ({"a": preferring(0, 1), "c": preferring(2, 3)},))
    idle = [] if router == "permod" else [("a", 2), ("a", 3), ("c", 0), ("c", 1)]
    assert [(problem.pool, problem.expert) for problem in recording.problems()] == idle
    assert recording.usage().where(modality="c").rows[0]["experts"] == [0, 0, 0.5, 0.5]


def test_classes_follow_the_samples_of_a_model():
    model, inputs = small_model().eval(), stays(3)  # as many samples as query times
    labels = torch.tensor([1.0, 0, 1])
    table = recorded(model, (inputs,), (inputs,)).by_class(labels.repeat(2), ["no", "yes"])
    chosen = {name: tuple(x[labels == 1] for x in given) for name, given in inputs.items()}
    expected = recorded(model, (chosen,)).usage("weight").rows
    for row, other in zip(table.where(**{"class": "yes"}).rows, expected, strict=True):
        assert row["samples"] == 4
        assert row["experts"] == pytest.approx(other["experts"], abs=1e-6)


def test_shift_when_a_modality_is_missing():
    model, inputs = small_model(mixer="time", dropout=0.5), stays(20)
    table = fk.monitor.missing_shift(model, iter([inputs]))
    assert model.training
    # This mixer keeps the modalities apart, so only the missing one's tokens can move.
    assert len(table.rows) == 9
    assert all((row["moved"] > 1e-6) == (row["missing"] == row["modality"]) for row in table.rows)

    layer = moe(top_k=1, gate=FixedGate(4, 1))
    before, after = (recorded(layer, (preferring(0, e),)) for e in (1, 3))
    [row] = fk.monitor.shift(before, after).rows
    assert (row["moved"], row["experts"]) == (0.5, [0, -0.5, 0, 0.5])


def test_mistakes_are_named():
    layer, x = moe(), torch.randn(3, WIDTH)
    with pytest.raises(ValueError, match="nothing was recorded"):
        recorded(layer).usage()
    with pytest.raises(ValueError, match="each of the 3 samples that MoE saw, got 2"):
        recorded(layer, (x,)).by_class([0, 1])
    for labels in ([0, 1, 0.5], [0, 1, None], np.ma.masked_equal([0, 1, -1], -1)):
        with pytest.raises(ValueError, match="whole class numbers"):
            recorded(layer, (x,)).by_class(labels)
    with pytest.raises(ZeroDivisionError), fk.monitor.record(layer, per_sample=False) as recording:
        layer(x), 1 / 0
    layer(x)
    assert recording.usage().rows[0]["tokens"] == 3
    with pytest.raises(ValueError, match="per_sample=True"):
        recording.by_class([0, 1, 1])
