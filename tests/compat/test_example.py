import runpy
import sys
from pathlib import Path


def test_the_example_swaps_the_attention_and_keeps_the_logits(capsys, monkeypatch):
    script = Path(__file__).parents[2] / "examples" / "accelerate_mtan.py"
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(script)["main"](["--batch", "2", "--steps", "1", "--device", "cpu"])
    lines = capsys.readouterr().out.splitlines()
    assert "  att: compat.mtan.multiTimeAttention" in lines
    before, after = (
        float(line.split()[3]) for line in lines if line.startswith(("before", "after"))
    )
    assert after < before / 4  # MiB
    assert float(lines[-1].split()[-1]) < 1e-5
