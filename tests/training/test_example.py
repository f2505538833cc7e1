import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples/train_with_notes.py"


@pytest.mark.slow  # downloads a model
def test_embedded_notes_raise_the_auroc(monkeypatch, capsys):
    pytest.importorskip("sentence_transformers")
    monkeypatch.setattr(sys, "argv", [str(SCRIPT)])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    without, with_notes = map(float, re.findall(r"AUROC with .*: (\S+)", capsys.readouterr().out))
    assert with_notes > without + 0.05
