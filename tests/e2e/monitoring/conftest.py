"""A cluster of these tests' own, since its alerts would act on the resources of the other end-to-end tests."""

import pytest

from tests.support.cluster import running_cluster

SHORT_TIMERS = [
    "operator.interval=1",
    "monitoring.podMonitor.interval=1s",
    "monitoring.rules.window=15s",
    "monitoring.rules.alerts.slowFirstToken.for=2s",
    "monitoring.rules.alerts.lowAcceptance.for=2s",
    "monitoring.alertmanagerConfig.groupWait=1s",
    "monitoring.alertmanagerConfig.groupInterval=2s",
]


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored") / "it's my [clüster]"
    with running_cluster(folder, SHORT_TIMERS, monitoring=True) as cluster:
        yield cluster
