import sys

import pytest
import torch
from torch.testing import assert_close

import fusemoe_kernels as fk
from tests.nn.cases import small_model, stays


@pytest.fixture
def model():
    return small_model(depth=2, capacity_factor=0.8, time_range=(0, 48))


@pytest.fixture
def recording(model):
    with fk.monitor.record(model) as recording:
        model(stays())
    return recording


def test_heat_maps_show_their_tables(model, recording):
    for plot, table, label in (
        (fk.monitor.plot_usage, recording.usage(), "% dropped"),
        (fk.monitor.plot_classes, recording.by_class([0, 1, 1, 0, 0], ["a", "b"]), "age: b"),
        (fk.monitor.plot_shift, fk.monitor.missing_shift(model, stays()), "without age"),
    ):
        figure = plot(table)
        panel = figure.axes[1]
        expected = [row["experts"] for row in table.where(layer="blocks.1.moe").rows]
        assert_close(
            torch.tensor(panel.images[0].get_array().tolist()), 100 * torch.tensor(expected)
        )
        assert label in panel.get_yticklabels()[-1].get_text()
    with pytest.raises(ValueError, match=r"rows from Recording\.by_class"):
        fk.monitor.plot_classes(recording.usage())


def test_attention_weights_are_those_that_the_model_uses(model):
    inputs, seen = stays(5, 9), []
    values, times, mask = inputs["labs"]
    encoder = model.encoders["labs"]
    encoder.output_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    encoder(values, times, mask)
    attention = fk.monitor.attention_weights(model, inputs, "labs", 1)
    averages = torch.einsum("bhqk,bk->bqh", attention.weights, values[..., 1].nan_to_num())
    assert_close(averages, seen[0].unflatten(2, (2, 2))[..., 1])
    assert attention.query_times.tolist() == [0, 24, 48]

    dots = fk.monitor.plot_attention(attention, 2).axes[0].collections[0]
    assert set(dots.get_offsets()[:, 0].tolist()) == set(times[2][mask[2, :, 1]].tolist())
    assert dots.get_array().sum() == pytest.approx(3)
    assert fk.monitor.plot_attention(attention, 0).axes[0].texts[0].get_text() == "never observed"


def test_without_matplotlib_the_extra_is_named(recording, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"fusemoe-kernels\[plot\]"):
        fk.monitor.plot_usage(recording.usage())


def test_names_are_shown_as_typed():
    name = r"a$x^$ \$ {0}"
    model = fk.nn.FuseMoE({name: 1, "b": 1}, 1, width=4, depth=1, num_queries=2, num_experts=2)
    inputs = dict.fromkeys(model.modalities, (torch.ones(1, 2, 1), torch.rand(1, 2), None))
    with fk.monitor.record(torch.nn.ModuleDict({name: model})) as recording:
        model(inputs)
    classes = recording.by_class([0], [name + "\n\x1b[2J"])
    assert str(classes).splitlines()[2].count(name) == 3
    assert str(classes).count(r"\n\x1b[2J") == 2
    for figure in (
        fk.monitor.plot_classes(fk.monitor.Table(name, recording.by_class([0], [name]).rows)),
        fk.monitor.plot_attention(fk.monitor.attention_weights(model, inputs, name, 0)),
    ):
        figure.draw_without_rendering()
        texts = figure.findobj(lambda item: name in getattr(item, "get_text", str)())
        assert texts
        assert not any(text.get_parse_math() for text in texts)
