"""A local cluster that the end-to-end tests share, and a namespace for each test."""

import uuid

import pytest

from specfleet_api.endpoint_resource import ENDPOINT_PLURAL
from specfleet_api.resource import GROUP, PLURAL, VERSION
from tests.support.cluster import running_cluster
from tests.support.waiting import eventually

SERVING_GROUP = {"test_admission", "test_serving", "test_data_path", "test_images"}
"""The shared cluster's tests spend most of their time waiting, so they run as two groups: these files, and the rest."""


def pytest_itemcollected(item):
    """Keeps the tests of one cluster on one pytest-xdist worker, since each worker starts its own session fixtures."""
    module_has_own_cluster = hasattr(item.module, "cluster")
    if "cluster" not in item.fixturenames or module_has_own_cluster or item.get_closest_marker("xdist_group"):
        return
    if item.path.parent.name == "monitoring":
        group = "monitoring-cluster"
    elif item.path.stem in SERVING_GROUP:
        group = "serving-cluster"
    else:
        group = "operator-cluster"
    item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster"), ["operator.interval=1"]) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    name = f"test-{uuid.uuid4().hex[:8]}"
    cluster.request("POST", "/api/v1/namespaces", json={"metadata": {"name": name}})
    eventually(lambda: cluster.get("-n", name, "serviceaccount/default", missing_ok=True))
    yield name
    # The namespace controller waits 5 s before it deletes anything, in which engines would go on starting.
    for plural in (ENDPOINT_PLURAL, PLURAL):
        cluster.api.delete(f"/apis/{GROUP}/{VERSION}/namespaces/{name}/{plural}")
    cluster.api.delete(f"/api/v1/namespaces/{name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Adds the ends of the cluster's logs to the report of a failed test."""
    report = yield
    fixtures = getattr(item, "funcargs", {})
    if report.failed and report.when == "call" and "cluster" in fixtures:
        report.sections.append(("cluster logs", fixtures["cluster"].log_tails(fixtures.get("namespace"))))
    return report
