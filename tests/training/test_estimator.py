import dataclasses
import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import fusemoe_kernels as fk
from fusemoe_kernels.training import Estimator
from tests.training.tables import ADMISSION, MODALITIES, TINY, labels, tables
from tests.training.test_files import RELEASED

HEART, BLOOD = pl.col("heart"), pl.col("blood")
LEARNING = dataclasses.replace(TINY, epochs=3, lr=0.02, dropout=0.0, average_decay=0.8)


def trained(events, outcomes, recipe=TINY, **options):
    options = {"modalities": MODALITIES} | options
    return Estimator(recipe, verbose=False).fit(events, outcomes, **options)


def every_fifth_missing(outcome):
    return pl.when(pl.col("subject_id") % 5 > 0).then(outcome)


@pytest.fixture(scope="module")
def known():
    return tables(200)


@pytest.fixture(scope="module")
def new():
    return tables(60, seed=1)


@pytest.fixture(scope="module")
def binary(known):
    events, states = known
    return trained(events, labels(states, boolean_value=every_fifth_missing(HEART > 0.3)), LEARNING)


def test_a_binary_task_is_learned(binary, new):
    events, outcomes = new[0], labels(new[1])
    probabilities = binary.predict_proba(events, outcomes.drop("boolean_value"))
    assert_allclose(probabilities.sum(1), 1)
    assert_array_equal(binary.predict(events, outcomes), binary.classes[probabilities.argmax(1)])
    score = fk.training.auroc(probabilities[:, 1], outcomes["boolean_value"].to_numpy())
    assert binary.evaluate(events, outcomes)["auroc"]["value"] == pytest.approx(score)
    assert score > 0.9
    assert binary.evaluate()["samples"] == 160
    assert binary.evaluate()["auroc"]["value"] > 0.85


def test_the_table_has_the_columns_of_meds_evaluation(binary, new):
    events, outcomes = new[0], labels(new[1]).reverse()
    table = binary.predict_table(events, outcomes)
    assert table.schema == {
        "subject_id": pl.Int64,
        "prediction_time": pl.Datetime("us"),
        "boolean_value": pl.Boolean,
        "predicted_boolean_value": pl.Boolean,
        "predicted_boolean_probability": pl.Float64,
    }
    assert table.select(outcomes.columns).equals(outcomes)
    in_order = binary.predict_proba(events, outcomes.reverse())[:, 1]
    assert_allclose(table["predicted_boolean_probability"][::-1], in_order, atol=1e-6)


@pytest.mark.parametrize("classes", [("low", "middle", "high"), (10, 2, 7)])
def test_classes_come_back_as_they_were_given(known, new, classes):
    low, middle, high = map(pl.lit, classes)
    outcome = pl.when(HEART < -0.5).then(low).when(HEART < 0.5).then(middle).otherwise(high)
    kind = "categorical_value" if isinstance(classes[0], str) else "integer_value"
    model = trained(known[0], labels(known[1], **{kind: every_fifth_missing(outcome)}), LEARNING)
    events, outcomes = new[0], labels(new[1], **{kind: every_fifth_missing(outcome)})
    table = model.predict_table(events, outcomes)
    assert model.classes.tolist() == sorted(classes)
    assert table[kind].to_list() == outcomes[kind].to_list()
    assert (table[f"predicted_{kind}"] == table[kind]).mean() > 0.7
    probabilities = [f"predicted_probability/{name}" for name in sorted(classes)]
    assert_allclose(table.select(probabilities).to_numpy().sum(1), 1)


def test_each_of_several_labels_is_learned_from_the_samples_that_have_it(known, new):
    outcomes = {"shock": every_fifth_missing(HEART > 0), "sepsis": BLOOD > 0, "rare": False}
    names = {"label": list(outcomes)}
    model = trained(known[0], labels(known[1], **outcomes), LEARNING, columns=names)
    scores = model.evaluate(new[0], labels(new[1], **outcomes))
    shock, sepsis, rare = (scores["outputs"][name]["auroc"]["value"] for name in outcomes)
    assert min(shock, sepsis) > 0.85
    assert rare is None
    assert scores["auroc"]["value"] == pytest.approx((shock + sepsis) / 2)
    assert model.predict(new[0]).shape == (60, 3)


def test_a_regression_predicts_in_the_unit_of_its_labels(known, new):
    days = 5000 + 300 * HEART
    model = trained(known[0], labels(known[1], float_value=every_fifth_missing(days)), LEARNING)
    outcomes = labels(new[1], float_value=days)
    error = np.abs(model.predict(new[0], outcomes) - outcomes["float_value"].to_numpy()).mean()
    assert error < 120
    assert model.evaluate(new[0], outcomes)["mae"]["value"] == pytest.approx(error, rel=1e-4)
    with pytest.raises(ValueError, match="call predict"):
        model.predict_proba(new[0])


def test_a_saved_estimator_predicts_the_same_from_pandas_in_any_order(binary, new, tmp_path):
    binary.save(tmp_path / "model.pt")
    loaded = Estimator.load(tmp_path / "model.pt", verbose=False)
    frame = pd.DataFrame(new[0].reverse().to_dict(as_series=False)).iloc[:, ::-1]
    assert_array_equal(loaded.predict_proba(frame), binary.predict_proba(new[0]))


def test_later_events_change_nothing_and_unknown_codes_are_reported(binary, new, capsys, tmp_path):
    events, outcomes = new[0], labels(new[1])
    later = events.drop_nulls().with_columns(pl.col("time") + datetime.timedelta(days=2))
    unknown = events.drop_nulls().with_columns(code=pl.lit("troponin\x1b[2J"))
    binary.save(tmp_path / "model.pt")
    found = Estimator.load(tmp_path / "model.pt").predict_proba([events, later, unknown], outcomes)
    assert_array_equal(found, binary.predict_proba(events, outcomes))
    assert r"troponin\x1b[2J" in capsys.readouterr().err


def test_an_explanation_is_the_change_when_the_events_are_deleted(binary, new):
    events, outcomes = new[0], labels(new[1])
    table = binary.predict_table(events, outcomes, explain=True)
    for name, [code] in MODALITIES.items():
        without = binary.predict_proba(events.filter(pl.col("code") != code), outcomes)[:, 1]
        change = without - table["predicted_boolean_probability"].to_numpy()
        assert_allclose(table[f"change_without/{name}"], change, atol=1e-5)
    assert table["change_without/labs"].gather_every(8).to_list() == [0] * 8  # they have none
    assert (
        table["change_without/vitals"].abs().mean() > table["change_without/patient"].abs().mean()
    )

    member, row = binary.predictor.members[1], 5
    samples = fk.data.read_tables(events, outcomes, schema=binary.predictor.schema).samples
    with fk.monitor.record(member) as recording:
        member(binary.predictor.prepare(samples).batch([row]))
    for usage in recording.usage("weight").rows:
        pairs = (
            pair.split(":") for pair in table[row, f"experts/{usage['modality']}/model2"].split()
        )
        expected = {f"e{n}": share for n, share in enumerate(usage["experts"]) if share}
        assert {name: float(share) for name, share in pairs} == pytest.approx(expected, abs=0.0051)


def test_a_long_stay_is_trained_on_and_pads_no_other(known, monkeypatch):
    steps = 50_000
    times = pl.datetime_range(ADMISSION, ADMISSION + datetime.timedelta(1), "1s", eager=True)
    long = pl.DataFrame({"time": times[:steps]}).select(
        pl.lit(0, pl.Int64).alias("subject_id"), "time", code=pl.lit("pulse"), numeric_value=0.5
    )
    shapes, forward = set(), fk.nn.FuseMoE.forward

    def spy(model, inputs):
        shapes.add((model.training, *inputs["vitals"][0].shape[:2]))
        return forward(model, inputs)

    monkeypatch.setattr(fk.nn.FuseMoE, "forward", spy)
    events = [known[0], long]
    model = trained(events, labels(known[1].head(32)))
    assert np.isfinite(model.predict_proba(events)).all()
    assert {(mode, size) for mode, size, length in shapes if length > 4} == {(True, 1), (False, 1)}


def test_static_columns_are_enough(known, new):
    columns = ["subject_id", "heart", "blood"]
    outcomes = labels(known[1]).drop("prediction_time")
    model = trained(None, outcomes, LEARNING, static=known[1].select(columns), modalities=None)
    risk = model.predict_proba(None, static=new[1].select(columns))[:, 1]
    assert fk.training.auroc(risk, new[1]["heart"].to_numpy() > 0.3) > 0.9


def test_fitting_leaves_the_callers_generator_alone(known):
    before = torch.get_rng_state()
    with torch.no_grad():
        trained(known[0], labels(known[1].head(20)))
    assert torch.equal(torch.get_rng_state(), before)


def test_mistakes_are_named(known):
    events, states = known
    with pytest.raises(ValueError, match="not trained"):
        Estimator().predict(events)
    with pytest.raises(ValueError, match="table with outcomes"):
        trained(events, None)
    with pytest.raises(ValueError, match="boolean_value must hold two different values"):
        trained(events, labels(states, boolean_value=True))
    with pytest.raises(ValueError, match="'b' must hold a label"):
        trained(events, labels(states, a=HEART > 0, b=None), columns={"label": ["a", "b"]})
    with pytest.raises(ValueError, match="5 folds need as many subjects with a label, got 3"):
        trained(events, labels(states.head(3), float_value=HEART), fk.training.Recipe())
    with pytest.raises(ValueError, match="trained on records"):
        Estimator.load(RELEASED)
    with pytest.raises(TypeError, match="recipe must be a Recipe"):
        Estimator({"epochs": 1})
