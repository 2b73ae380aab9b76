"""Passes that cannot finish, against a stand-in that misbehaves as the real API server cannot be made to."""

import asyncio
import copy

import pytest

from specfleet_operator.controller.collector import build_registry
from specfleet_operator.controller.reconcile import Reconciler
from specfleet_operator.controller.work_queue import WorkQueue
from specfleet_operator.kube.client import ApiError
from specfleet_operator.render.images import ImagePolicy
from specfleet_operator.validation.allowlist import Allowlist
from tests.support.operator import resource


class Server:
    """Gives the resource, and fails every other read with `error`."""

    def __init__(self):
        self.manifest = resource().to_manifest()
        self.error = ApiError(503, "etcd is down")
        self.takes_status = True
        self.events = asyncio.Queue()

    async def get(self, kind, *_):
        if kind != "SpeculativeDeployment":
            raise self.error
        return copy.deepcopy(self.manifest)

    async def set_status(self, kind, resource, status):
        if not self.takes_status:
            raise self.error
        self.manifest["status"] = status
        return copy.deepcopy(self.manifest)

    async def create(self, event):
        self.events.put_nowait(event)

    def holding(self):
        return {c["type"]: c["reason"] for c in self.manifest["status"]["conditions"] if c["status"] == "True"}


@pytest.fixture
def server():
    return Server()


@pytest.fixture
async def first_warning(server):
    """Runs passes, and gives the first Event and the operator's metrics."""
    queue = WorkQueue(
        0.001, lambda: Reconciler(server, None, images=ImagePolicy("engine"), allowlist=Allowlist(), pod_timeout_s=1)
    )

    async def run():
        queue.lead()
        queue.resource_changed("team", "chat", 3)
        event = await asyncio.wait_for(server.events.get(), 60)
        assert event["type"] == "Warning"
        return event, build_registry(queue, WorkQueue(1, None))

    yield run
    await queue.close()


def stalled(registry, reason):
    labels = {"namespace": "team", "speculativedeployment": "chat", "condition": "Stalled", "reason": reason}
    return registry.get_sample_value("specfleet_deployment_condition", labels)


async def test_an_api_server_that_fails_is_a_passing_error(server, first_warning):
    event, registry = await first_warning()
    assert (event["message"], stalled(registry, "AsExpected")) == ("etcd is down", 0)
    assert server.holding() == {"Reconciling": "ApiUnavailable", "Degraded": "ApiUnavailable"}


async def test_a_spec_that_cannot_be_read_stalls_and_names_the_field(server, first_warning):
    server.manifest["spec"]["device"] = "tpu"
    event, registry = await first_warning()
    assert event["message"].startswith("Stalled: spec.device:")
    assert (server.holding()["Stalled"], stalled(registry, "SpecUnreadable")) == ("SpecUnreadable", 1)


async def test_a_status_that_cannot_be_stored_still_gives_the_event_and_the_metric(server, first_warning):
    server.error = ApiError(403, "forbidden")
    server.takes_status = False
    event, registry = await first_warning()
    assert (event["reason"], stalled(registry, "ApiRefused")) == ("ApiRefused", 1)
