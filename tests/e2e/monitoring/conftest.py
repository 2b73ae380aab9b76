"""A cluster of these tests' own, since its alerts would act on the resources of the other end-to-end tests."""

import pytest

from tests.support.cluster import running_cluster
from tests.support.monitoring import SHORT_TIMERS


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored") / "it's my [clüster]"
    with running_cluster(folder, SHORT_TIMERS, monitoring=True) as cluster:
        yield cluster
