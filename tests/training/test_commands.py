"""`fusemoe-kernels train --events` and `predict`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose

from fusemoe_kernels import cli
from fusemoe_kernels.training import Estimator, auroc, baselines, comparison
from tests.training.tables import MODALITIES, TINY, labels, tables
from tests.training.test_files import RELEASED

TRAIN = "train --events events.csv --labels labels.csv --epochs 1 --folds 2 --out run"
PREDICT = "predict model.pt --events new.parquet --out predictions.csv"


@pytest.fixture(scope="module")
def model():
    events, states = tables(32)
    return Estimator(TINY, verbose=False).fit(events, labels(states), modalities=MODALITIES)


@pytest.fixture(autouse=True)
def files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    (events, states), (new, new_states) = tables(32), tables(12, seed=1)
    events.write_csv("events.csv")
    labels(states).write_csv("labels.csv")
    new.write_parquet("new.parquet")
    labels(new_states).write_csv("new_labels.csv")
    Path("groups.json").write_text(json.dumps(MODALITIES))
    model.save("model.pt")


def run(command):
    return cli.main(command.split())


def test_train_compare_and_predict_agree(capsys, monkeypatch):
    monkeypatch.setattr(baselines, "TREES", 2)
    monkeypatch.setattr(comparison, "TIMED_CALLS", 1)
    test = "--test-events new.parquet --test-labels new_labels.csv"
    assert run(f"{TRAIN} {test} --modalities groups.json --compare") == 0
    found, (printed, told) = json.loads(Path("run/metrics.json").read_text()), capsys.readouterr()
    assert found["modalities"] == MODALITIES
    assert all(f"Modality {name}" in told for name in MODALITIES)
    assert {"auroc", "auprc", "brier", "calibration"} < set(found["validation"]) & set(
        found["test"]
    )

    assert run("predict run --events new.parquet --labels new_labels.csv --out new/p.parquet") == 0
    assert f"{found['test_auroc']:#.4g}" in capsys.readouterr().err
    written = pl.read_csv("run/validation_predictions.csv"), pl.read_parquet("new/p.parquet")
    rows = {row["model"]: row for row in found["comparison"]}
    for name, table in zip(("validation", "test"), written, strict=True):
        score = auroc(table["predicted_boolean_probability"], table["boolean_value"])
        assert found[f"{name}_auroc"] == rows["FuseMoE"][name] == pytest.approx(score)
    singles = [f"Only {name}" for name in sorted(MODALITIES)]
    others = ["Early fusion", "Late fusion", "One dense expert", "Gradient boosting"]
    assert list(rows) == ["FuseMoE", *singles, *others]
    assert all(f"| {name} " in printed for name in rows)
    assert rows["Only vitals"]["validation"] > rows["Only patient"]["validation"]


def test_options_name_the_columns_of_several_labels_and_prediction_remembers_them():
    events, states = tables(32)
    events.rename({"subject_id": "stay", "code": "item"}).write_csv("events.csv")
    outcomes = labels(states, a=pl.col("heart") > 0, b=pl.col("blood") > 0)
    outcomes.rename({"subject_id": "stay"}).write_csv("labels.csv")
    assert run(f"{TRAIN} --columns subject=stay label=b --columns code=item label=a") == 0
    assert run("predict run --events events.csv --labels labels.csv --out p.csv") == 0
    table = pl.read_csv("p.csv")
    assert table["boolean_value/a"].to_list() == outcomes["a"].to_list()
    assert table.columns[-2:] == [f"predicted_boolean_probability/{name}" for name in "ba"]


def test_predict_needs_no_labels_and_keeps_an_earlier_file(model):
    Path("predictions.csv").write_text("mine")
    assert [run(f"{PREDICT} --explain") for _ in range(2)] == [0, 0]
    assert [path.read_text() for path in Path().glob("*.earlier-*")] == ["mine"]
    table = pl.read_csv("predictions.csv")
    assert table["subject_id"].to_list() == list(range(1000, 1012))
    assert_allclose(
        table["predicted_boolean_probability"], model.predict_proba("new.parquet")[:, 1]
    )
    assert {"change_without/labs", "experts/labs/model2"} < set(table.columns)


def test_an_id_is_no_formula_in_a_csv_and_is_unchanged_in_parquet():
    ids = ["-7", "=1+1", "@a", "plain"]
    events, _ = tables(4)
    events.with_columns(pl.col("subject_id").replace_strict(range(4), ids)).write_parquet(
        "new.parquet"
    )
    assert run(PREDICT) == run(PREDICT.replace(".csv", ".parquet")) == 0
    assert pl.read_csv("predictions.csv")["subject_id"].to_list() == ["-7", "'=1+1", "'@a", "plain"]
    assert pl.read_parquet("predictions.parquet")["subject_id"].to_list() == ids


def test_subjects_in_both_sets_are_pointed_out(capsys):
    assert run(f"{TRAIN} --test-events events.csv --test-labels labels.csv") == 0
    assert "32 subjects are also trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --events events.csv", "tables need --labels"),
        (f"{TRAIN} --test-events new.parquet", "tables need --test-labels"),
        (f"{TRAIN} --physionet data", "--physionet cannot go with --events"),
        (f"{TRAIN} --events nowhere.csv", "nowhere.csv"),
        (f"{TRAIN} --columns subject=", "--columns subject=NAME"),
        ("predict model.pt --out p.csv", "needs --events or --static"),
        (f"{PREDICT} --out new.parquet", "--out must lie apart from --events"),
        (f"{PREDICT} --out model.pt", "--out must lie apart from RUN"),
        (f"{PREDICT} --out .", "--out must be a file"),
        ("predict . --events new.parquet --out p.csv", "weights.pt"),
        ("predict labels.csv --events new.parquet --out p.csv", "must be the weights.pt"),
        ("predict released.pt --events new.parquet --out p.csv", "trained on records"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(command, message, capsys):
    Path("released.pt").symlink_to(RELEASED / "weights.pt")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run(command) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.slow
def test_torchrun_trains_what_one_process_does():
    arguments = f"{TRAIN} --folds 3 --compare --device cpu"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += ["-m", "fusemoe_kernels", *arguments.split(), "--out", "shared"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(cli.__file__).parents[1])}
    with subprocess.Popen(command, env=os.environ | loopback, stdout=subprocess.PIPE) as launcher:
        try:
            printed, _ = launcher.communicate(timeout=600)
        finally:
            launcher.terminate()  # unlike kill, this lets torchrun stop its workers
    assert (launcher.returncode, printed.count(b"Validation:")) == (0, 1)
    assert run(arguments) == 0
    members = [torch.load(f"{out}/weights.pt")["members"] for out in ("shared", "run")]
    torch.testing.assert_close(*members, rtol=0, atol=0)
    shared, alone = (json.loads(Path(out, "metrics.json").read_text()) for out in ("shared", "run"))
    for row, expected in zip(shared["comparison"], alone["comparison"], strict=True):
        assert row["validation"] == expected["validation"]
