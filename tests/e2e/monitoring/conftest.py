"""A cluster of these tests' own, since its alerts would act on the resources of the other end-to-end tests."""

import pytest

from specfleet_cli.cluster.lifecycle import LocalCluster
from tests.support.cluster import Cluster

QUICK = [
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
    local = LocalCluster(tmp_path_factory.mktemp("monitored") / "it's my [clüster]")
    local.up(QUICK, gpus=0, attached=True, monitoring=True)
    yield Cluster(local)
    local.down()
