import pytest


def slow_except(cases, *quick):
    """Parameters for a test, of which only those named in `quick` are part of `make test`."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
