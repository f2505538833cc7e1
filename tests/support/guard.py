"""The proof that a test ran on the kernels that it is about, and not on their fallback."""

import contextlib
from unittest import mock

from fusemoe_kernels.runtime import backend

FAMILIES = ("attention", "gate", "routing", "experts", "tokens")  # each has a folder of tests


class Launches(list):
    """The (operator, backend) of each launch, and in `by_family` each (family, backend)."""

    def __init__(self):
        super().__init__()
        self.by_family = set()


@contextlib.contextmanager
def choices_of_backend():
    """Yields the set of each (family, backend) chosen for a call that kernels should serve."""
    choices, resolve = set(), backend._resolve_once

    def recording(family, gpu_backend, request, device):
        chosen = resolve(family, gpu_backend, request, device)
        has_kernels = backend._preferred(gpu_backend, request, device)[0] != "reference"
        if has_kernels:
            choices.add((family, chosen))
        return chosen

    with mock.patch.object(backend, "_resolve_once", recording):
        yield choices


def assert_kernels_ran(wanted, folder, choices, launched):
    """`choices` and `launched` are sets of (family, backend)."""
    if wanted == "reference":
        assert not launched
    elif folder in FAMILIES:
        assert (folder, wanted) in launched, f"no {wanted} kernel of {folder} ran"
    else:
        assert wanted in {name for _, name in launched}, f"no {wanted} kernel ran"
        assert choices <= launched, f"no kernel ran for {choices - launched}"
