"""Weights saved with a release load, whole, into every later one, and mean the same there.

Each file in released/ holds the small layers of subjects.py: their state dicts, inputs and outputs.
Never change one. `python -m tests.contract.test_state_dicts VERSION` adds a release's.
"""

import sys
from pathlib import Path

import pytest
import torch

from tests.contract.subjects import LAYERS, WIDTH, assert_close, floats_of, layer, tokens

RELEASED = Path(__file__).parent / "released"
KEPT = {subject.name: subject for subject in [*LAYERS, layer("KMeansGate", tokens, WIDTH, 3)]}


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.pt")), ids=lambda path: path.stem)
def test_released_weights_give_the_same_outputs(path):
    for name, (state, arguments, outputs) in torch.load(path).items():
        module = KEPT[name].build().eval()
        module.load_state_dict(state)
        assert_close(floats_of(module(*arguments)), outputs)


if __name__ == "__main__":
    saved = {}
    for name, subject in KEPT.items():
        module, arguments = subject.make(3)
        with torch.no_grad():
            for parameter in module.parameters():
                parameter += 0.1 * torch.randn_like(parameter)  # some start at 0
            saved[name] = module.state_dict(), arguments, floats_of(module.eval()(*arguments))
    torch.save(saved, RELEASED / f"{sys.argv[1]}.pt")
