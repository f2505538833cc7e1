"""Each combination of working and missing parts gives the reference's results, with a warning."""

import warnings

import pytest

import fusemoe_kernels as fk
from fusemoe_kernels.runtime import availability, backend, kernel_op
from tests.contract.subjects import MODEL, OPERATIONS, assert_close, step
from tests.support.targets import TRITON

pytest.importorskip("triton")

# Between them, these reach every family. Capacity drops some of the second one's choices.
SUBJECTS = [MODEL, next(subject for subject in OPERATIONS if subject.name == "ffn-wide")]


@pytest.fixture
def remove(monkeypatch):
    """Makes a backend unusable, as a driver that is too old or a missing compiler would."""

    def no_extension():
        raise AssertionError("the extension was called")

    def remove(part):
        monkeypatch.setattr(availability, f"_{part}_obstacle", lambda device: f"no {part} here")
        if part == "native":
            monkeypatch.setattr(kernel_op, "native_module", no_extension)

    caches = availability.obstacle, backend._resolve_once
    for cache in caches:
        cache.cache_clear()
    yield remove
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("subject", SUBJECTS, ids=str)
@pytest.mark.parametrize("missing", [["native"], ["triton"], ["native", "triton"]], ids="-".join)
def test_the_other_parts_carry_on(remove, launches, missing, subject):
    module, arguments = subject.make(device=TRITON[0].device)
    for part in missing:
        remove(part)
    with fk.use_backend("triton"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = step(module, arguments)

    assert {name for _, name in launches} == {"native", "triton"} - set(missing)
    causes = {str(warning.message).split(": ")[-1] for warning in caught}
    assert causes >= {f"no {part} here" for part in missing}
    with fk.use_backend("reference"):
        assert_close(found, step(module, arguments))
