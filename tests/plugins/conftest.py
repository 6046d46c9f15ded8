import pytest

from support.clusters import local_cluster


@pytest.fixture(scope="module")
def cluster():
    """For the tests that leave it as they found it."""
    with local_cluster() as started:
        yield started
