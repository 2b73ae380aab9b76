"""One local cluster for all end-to-end tests, and a namespace for each."""

import uuid

import pytest

from specfleet_cli.cluster.lifecycle import LocalCluster
from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    local = LocalCluster(tmp_path_factory.mktemp("cluster"))
    local.up(["operator.interval=1"], gpus=0, attached=True)
    yield Cluster(local)
    local.down()


@pytest.fixture
def namespace(cluster):
    name = f"test-{uuid.uuid4().hex[:8]}"
    cluster.kubectl("create", "namespace", name)
    cluster.kubectl("wait", "-n", name, "--for=create", "serviceaccount/default")
    yield name
    cluster.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and report.when == "call" and "cluster" in fixtures:
        report.sections.append(("cluster logs", fixtures["cluster"].log_tails(fixtures.get("namespace"))))
    return report
