import pytest

from tests.support.guard import assert_kernels_ran

ROUTING, EXPERTS = ("routing", "native"), ("experts", "native")


@pytest.mark.parametrize(
    ("folder", "choices"),
    [("experts", {ROUTING}), ("nn", {ROUTING, EXPERTS}), ("nn", {("experts", "reference")})],
)
def test_a_tests_own_routing_does_not_vouch_for_the_experts(folder, choices):
    assert_kernels_ran("native", folder, {ROUTING, EXPERTS}, {ROUTING, EXPERTS})
    with pytest.raises(AssertionError, match="experts"):
        assert_kernels_ran("native", folder, choices, {ROUTING})
