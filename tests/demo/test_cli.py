import functools
import json
import re
import runpy
import sys
import types

import pytest
import torch

import fusemoe_kernels as fk
from fusemoe_kernels import cli, demo
from fusemoe_kernels.demo import gate_table, timing
from fusemoe_kernels.training import metrics as scores
from fusemoe_kernels.training import run
from tests.data.challenge_files import write_learnable_set


@pytest.fixture(autouse=True)
def small_runs(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "simulated_cohort", functools.partial(demo.simulated_cohort, 40, 40))
    monkeypatch.setattr(timing, "WARMUP_STEPS", 0)
    monkeypatch.setattr(timing, "TIMED_STEPS", 1)
    monkeypatch.setattr(scores, "RESAMPLES", 2)
    monkeypatch.setattr(gate_table, "SEEDS", (0,))


@pytest.fixture
def without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_train_writes_metrics_weights_and_figures(tmp_path, capsys):
    assert cli.main(["train", "--epochs", "1", "--gate", "gaussian"]) == 0
    out = tmp_path / "runs" / "simulated"
    found, (printed, progress) = metrics(out), capsys.readouterr()
    records, labels = cli.simulated_cohort().test
    predictor = demo.Predictor.load(out / "weights.pt", found["device"])
    assert found["test_auroc"] == found["test"]["auroc"]["value"]
    assert found["test_auroc"] == demo.auroc(predictor.predict(records), labels)
    assert predictor.members[0].blocks[0].moe.gate.kind == "gaussian"
    assert f"{found['test_auroc']:.4f}" in printed
    assert f"{found['step_ms']:.1f} ms, against {found['reference_step_ms']:.1f} ms" in printed
    assert "100%" in progress
    assert found["threads"] == 1
    assert [path.read_bytes()[:4] for path in out.glob("routing_*.png")] == [b"\x89PNG"] * 3


@pytest.mark.usefixtures("without_matplotlib")
def test_set_b_is_only_scored_and_earlier_runs_are_kept(tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    (out / "weights.pt").write_text("mine too")
    for flip in (False, True):
        folder = write_learnable_set(tmp_path / f"data-{flip}", "a", 60)
        write_learnable_set(folder, "b", 30, flip)
        arguments = ["--physionet", str(folder), "--out", str(out), "--seed", "3", "--epochs", "4"]
        assert cli.main(["train", *arguments]) == 0

    first, second = metrics(out / "earlier-2"), metrics(out)
    assert first["test_auroc"] > 0.9
    assert second["test_auroc"] == pytest.approx(1 - first["test_auroc"])
    runs = [torch.load(folder / "weights.pt") for folder in (out / "earlier-2", out)]
    for key in ("members", "scaler"):
        torch.testing.assert_close(runs[0][key], runs[1][key], atol=0, rtol=0)
    stays = fk.data.read_physionet(folder, "b")
    risk = demo.Predictor.load(out / "weights.pt").predict(stays.records)
    assert demo.auroc(risk, stays.labels) == pytest.approx(second["test_auroc"])

    assert (out / "notes.txt").read_text() == "mine"
    assert (out / "earlier-1" / "weights.pt").read_text() == "mine too"
    printed = capsys.readouterr().out
    assert str(out / "earlier-2") in printed
    assert "pip install matplotlib" in printed


def test_compare_gates_prints_a_row_for_each_gate(capsys):
    assert cli.main(["compare-gates", "--epochs", "1", "--folds", "2"]) == 0
    cell = r" [01]\.\d{4} \([01]\.\d{4} to [01]\.\d{4}\) \|"
    rows = re.findall(rf"^\| `(\w+)` \|((?:{cell}){{3}})$", capsys.readouterr().out, re.MULTILINE)
    assert [gate for gate, _ in rows] == ["laplace", "gaussian", "softmax"]
    assert len({scores for _, scores in rows}) > 1


@pytest.mark.usefixtures("without_matplotlib")
def test_a_failure_after_the_training_keeps_both_runs_apart(tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "record_routing", interrupt)
    (tmp_path / "metrics.json").write_text("earlier")
    assert cli.main(["train", "--epochs", "1", "--out", str(tmp_path)]) == 130
    [weights] = tmp_path.rglob("weights.pt")
    assert len(demo.Predictor.load(weights).members) == 5
    assert f"weights.pt, metrics.json in {weights.parent}" in capsys.readouterr().err
    assert (tmp_path / "metrics.json").read_text() == "earlier"


@pytest.mark.gpu
@pytest.mark.usefixtures("without_matplotlib")
def test_train_with_a_cuda_graph(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "simulated_cohort", demo.simulated_cohort)
    assert cli.main(["train", "--cuda-graph", "--out", str(tmp_path)]) == 0
    assert metrics(tmp_path)["test_auroc"] > 0.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--physionet", "nowhere"], "nowhere is not a folder"),
        (["--physionet", "data"], "set-b is missing"),
        (["--physionet", "broken"], "2.txt, line 7: expected a number, got 'high'"),
        (["--out", "data/Outcomes-a.txt"], "--out must be a folder"),
        (["--cuda-graph", "--device", "cpu"], "--cuda-graph needs a CUDA device"),
    ],
)
def test_a_failure_is_one_line(arguments, message, tmp_path, capsys):
    write_learnable_set(tmp_path / "data", "a", 6)
    with (write_learnable_set(tmp_path / "broken", "a", 6) / "set-a" / "2.txt").open("a") as file:
        file.write("05:00,HR,high\n")
    assert cli.main(["train", *arguments]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("fusemoe-kernels: error: ")
    assert message in last_line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "command", ["train --seed -1", "train --epochs 0", "train --gate x", "check --device cuda:99"]
)
def test_a_bad_option_is_named(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(command.split())
    assert f"argument {command.split()[1]}" in capsys.readouterr().err


@pytest.mark.parametrize(("options", "status"), [([], 3), (["--device", "cpu", "--all"], 4)])
def test_check_exits_with_the_checks_status(options, status, monkeypatch):
    statuses = {(None, False): 3, ("cpu", True): 4}
    check = types.SimpleNamespace(run=lambda *arguments: statuses[arguments])
    monkeypatch.setitem(sys.modules, "fusemoe_kernels.check", check)
    monkeypatch.setattr(sys, "argv", ["fusemoe-kernels", "check", *options])
    with pytest.raises(SystemExit, match=str(status)):
        runpy.run_module("fusemoe_kernels", run_name="__main__")
