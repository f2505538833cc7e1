from fusemoe_kernels.accuracy import compare


def assert_matches_reference(function, **inputs):
    """Outputs, and the gradients of the inputs that require one, against float64."""
    failed = [row for row in compare(function, inputs) if not row.passed]
    assert not failed, failed
