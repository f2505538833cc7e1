"""The simulator reports the faults that it is there to find."""

import pytest
import torch

from tests.support.simulator.card import run_simulated
from tests.support.simulator.machine import Fault
from tests.support.simulator.miscompilation import stale_descriptor

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from fusemoe_kernels.runtime.triton_launch import launch  # noqa: E402


@triton.jit(do_not_specialize=["place"])
def fetch(table, place, out):
    """Every program writes out[0]: the last to run wins."""
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out, tl.load(source + place))


def fetch_through_pointers(place):
    sources, out = [torch.full((4,), 1.0), torch.full((4,), 2.0)], torch.empty(1)
    launch(fetch, 2, torch.tensor([source.data_ptr() for source in sources]), place, out)
    return out.item()


def test_a_race_changes_with_the_order():
    assert run_simulated(fetch_through_pointers, 3).result == 2
    assert run_simulated(fetch_through_pointers, 3, backwards=True).result == 1


def test_a_read_past_the_end_faults():
    with pytest.raises(Fault, match=r"fetch: global address outside .* ld\.global"):
        run_simulated(fetch_through_pointers, 4)


DEFINITION = "/*0010*/ UMOV UR8, 0x400 ;"
ADDITION = "/*0020*/ UIADD3 UR6, UR8, 0x2, URZ ;"
PRODUCT = """
/*0030*/ UMOV UR7, 0x40000040 ;
/*0040*/ HGMMA.64x64x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;
"""


def test_the_scan_finds_an_addition_above_its_descriptors_definition():
    argument = "/*0000*/ ULDC UR8, c[0x0][0x218] ;"
    assert stale_descriptor("\n".join([argument, DEFINITION, ADDITION, PRODUCT])) is None
    assert stale_descriptor("\n".join([argument, ADDITION, DEFINITION, PRODUCT])) == "0040"
