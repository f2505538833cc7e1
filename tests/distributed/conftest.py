import pytest

from tests.distributed.worlds import close_worlds


@pytest.fixture(scope="package", autouse=True)
def worlds_are_closed():
    yield
    close_worlds()
