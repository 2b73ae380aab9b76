"""When a resource is read and its status written. The end-to-end tests meet the real API server."""

import copy

import pytest

from specfleet_api.status import SpeculationStatus
from specfleet_operator.kube.kinds import DEPLOYMENTS
from specfleet_operator.kube.resource_cache import ResourceCache


class Server:
    def __init__(self):
        metadata = {"name": "chat", "uid": "one", "resourceVersion": "1"}
        self.manifest = {"metadata": metadata, "spec": {"target": {"model": "m"}}, "status": {}}
        self.requests = []

    @property
    def version(self):
        return self.manifest["metadata"]["resourceVersion"]

    def change(self, **parts):
        self.manifest |= parts
        self.manifest["metadata"]["resourceVersion"] = str(int(self.version) + 1)

    async def get(self, *_):
        self.requests.append("read")
        return copy.deepcopy(self.manifest)

    async def set_status(self, kind, resource, status):
        self.requests.append("write")
        self.change(status=status)
        return copy.deepcopy(self.manifest)


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def one_pass(server):
    cache = ResourceCache(server, DEPLOYMENTS)
    cache.max_age_s = cache.write_gap_s = 3600

    async def run(watched=None, **changes):
        deployment = await cache.read("default", "chat", watched or server.version)
        await cache.write(deployment, deployment.status.model_copy(update=changes))
        return deployment

    return run


async def test_measurements_wait_but_a_new_k_is_stored_at_once(server, one_pass):
    await one_pass(kv_usage=0.1)
    await one_pass(kv_usage=0.2)
    assert (await one_pass(watched="1")).status.kv_usage == 0.2
    assert (server.requests, server.manifest["status"]["kvUsage"]) == (["read", "write"], 0.1)
    await one_pass(speculation=SpeculationStatus(k=7))
    assert (server.manifest["status"]["speculation"], server.manifest["status"]["kvUsage"]) == ({"k": 7}, 0.2)


async def test_an_edit_of_the_spec_keeps_the_waiting_measurements_and_one_of_the_status_wins(server, one_pass):
    await one_pass(kv_usage=0.1)
    await one_pass(kv_usage=0.2)
    server.change(spec={"target": {"model": "other"}})
    observed = await one_pass()
    assert (observed.spec.target.model, observed.status.kv_usage) == ("other", 0.2)
    server.change(status={"kvUsage": 0.9})
    assert (await one_pass()).status.kv_usage == 0.9
