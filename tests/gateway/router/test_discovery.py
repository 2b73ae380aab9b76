"""The list and the watch of a resource's pods, against a scripted API server on loopback."""

import asyncio
import json
from contextlib import suppress

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from specfleet_api.kube.labels import (
    ADAPTERS_ANNOTATION,
    CANARY_LABEL,
    CANARY_WEIGHT_ANNOTATION,
    RUNTIME_LABEL,
    SERVED_NAME_ANNOTATION,
)
from specfleet_api.resource import KIND
from specfleet_api.settings import GRPC_PORT, EngineSettings
from specfleet_gateway.router.discovery import Discovery
from specfleet_gateway.router.fleet import Endpoint
from specfleet_operator.kube.names import ENGINE
from specfleet_operator.runtimes.specfleet import serve_args

ADDRESS = f"127.0.0.9:{GRPC_PORT}"
MODEL = "/models/$(a)$$b"


def owned(name, owner_kind, owner_name, owner_uid):
    owner = {"kind": owner_kind, "name": owner_name, "uid": owner_uid, "controller": True}
    return {"metadata": {"name": name, "uid": f"{name}-uid", "resourceVersion": "8", "ownerReferences": [owner]}}


def engine_spec(model):
    """As the operator writes it, behind an injected container."""
    engine = {"name": ENGINE, "args": serve_args("chat", EngineSettings(model, k=3), swappable_draft=True)}
    return {"spec": {"containers": [{"name": "proxy", "args": ["--", "other"]}, engine]}}


def deployment(model, owner="chat"):
    return owned("chat", KIND, owner, "resource-uid") | {"spec": {"template": engine_spec(model)}}


def pod(name, replica_set="ours", uid=None, phase="Running", ip="127.0.0.9", **metadata):
    manifest = owned(name, "ReplicaSet", replica_set, uid or f"{replica_set}-uid")
    manifest["metadata"] |= metadata
    status = {"podIP": ip, "phase": phase, "conditions": [{"type": "Ready", "status": "True"}]}
    return manifest | engine_spec(MODEL) | {"status": status}


def event(kind, manifest):
    return json.dumps({"type": kind, "object": manifest}).encode() + b"\n"


class ApiServer:
    """Lists `pods`. A watch sends what is put in `lines`, and ends at None."""

    def __init__(self):
        self.pods = [pod("a")]
        self.lines = asyncio.Queue()
        self.watch_queries = []
        self.owners = {
            "ours": owned("ours", "Deployment", "chat", "chat-uid"),
            "theirs": owned("theirs", "Deployment", "chat", "another-uid"),
            "chat": deployment(MODEL),
        }
        self.changes = asyncio.Queue()
        self.model = None
        """The one that came with the last change."""
        self.adapters = None

    def on_change(self, endpoints, model, adapters):
        self.changes.put_nowait((dict(endpoints), model, adapters))

    async def next_change(self):
        endpoints, self.model, self.adapters = await asyncio.wait_for(self.changes.get(), 60)
        return endpoints

    async def get_pods(self, request):
        assert request.headers["authorization"] == "Bearer secret"
        if "watch" not in request.query:
            return web.json_response({"items": self.pods, "metadata": {"resourceVersion": "7"}})
        self.watch_queries.append(request.query)
        response = web.StreamResponse()
        await response.prepare(request)
        with suppress(ConnectionError):
            while line := await self.lines.get():
                await response.write(line)
        return response

    async def get_owner(self, request):
        manifest = self.owners.get(request.match_info["name"])
        return web.json_response(manifest, status=200 if manifest else 404)


@pytest.fixture
async def api(tmp_path):
    api = ApiServer()
    app = web.Application()
    app.router.add_get("/api/v1/namespaces/team/pods", api.get_pods)
    app.router.add_get("/apis/apps/v1/namespaces/team/{kind}/{name}", api.get_owner)
    async with TestServer(app, host="127.0.0.1") as server:
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "users": [{"name": "u", "user": {"token": "secret"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        path = tmp_path / "kubeconfig"
        path.write_text(json.dumps(kubeconfig))
        discovery = Discovery(str(path), "team", "chat", api.on_change, retry_s=0, poll_s=0.05)
        running = asyncio.create_task(discovery.run())
        assert await api.next_change() == {"a": Endpoint(ADDRESS, ready=True, model=MODEL)}
        yield api
        assert not running.done()
        running.cancel()
        await asyncio.wait([running])


async def test_events_change_the_endpoints_however_long_they_are(api):
    api.lines.put_nowait(event("ADDED", pod("b", annotations={"long": "x" * 1_500_000})))
    assert (await api.next_change()).keys() == {"a", "b"}
    api.lines.put_nowait(event("MODIFIED", pod("a", deletionTimestamp="2026-01-01T00:00:00Z")))
    assert (await api.next_change())["a"].terminating
    api.lines.put_nowait(event("DELETED", pod("a")))
    assert (await api.next_change()).keys() == {"b"}
    api.lines.put_nowait(event("MODIFIED", pod("b", phase="Failed")))
    assert await api.next_change() == {}
    [query] = api.watch_queries
    assert (query["resourceVersion"], query["timeoutSeconds"]) == ("7", "120")
    assert "=chat," in query["labelSelector"]


async def test_an_ipv6_address_is_put_in_brackets(api):
    api.lines.put_nowait(event("ADDED", pod("b", ip="::1")))
    assert (await api.next_change())["b"].address == f"[::1]:{GRPC_PORT}"


async def test_without_pods_the_model_is_the_deployments_and_follows_it(api):
    assert api.model == MODEL
    api.owners["chat"] = deployment("org/second")
    api.lines.put_nowait(event("DELETED", pod("a")))
    assert (await api.next_change(), api.model) == ({}, "org/second")
    api.owners["chat"] = deployment("org/third")
    assert (await api.next_change(), api.model) == ({}, "org/third")
    assert api.adapters == []
    api.owners["chat"]["metadata"]["annotations"] = {ADAPTERS_ANNOTATION: "sql org/legal"}
    assert (await api.next_change(), api.adapters) == ({}, ["sql", "org/legal"])


@pytest.mark.parametrize("name", ["chat-plain", "chat-trial"])
async def test_a_vllm_pod_of_a_further_deployment_is_an_engine_if_the_resource_owns_that(api, name):
    api.owners["further"] = owned("further", "Deployment", name, f"{name}-uid")
    further = pod("b", "further", labels={RUNTIME_LABEL: "vllm"})
    further["spec"] = {"containers": [{"name": ENGINE, "args": ["org/a$$b", "--dtype=float32"]}]}
    api.owners[name] = owned(name, KIND, name, "another-uid")
    api.lines.put_nowait(event("ADDED", further))
    assert (await api.next_change()).keys() == {"a"}
    api.owners[name] = owned(name, KIND, "chat", "resource-uid")
    api.lines.put_nowait(event("MODIFIED", further))
    assert (await api.next_change())["b"].model == "org/a$b"


async def test_a_pod_with_another_owner_chain_is_left_out(api):
    for stranger in (pod("b", ownerReferences=[]), pod("b", "theirs"), pod("b", "absent"), pod("b", uid="old")):
        api.lines.put_nowait(event("ADDED", stranger))
        assert (await api.next_change()).keys() == {"a"}
    api.owners["chat"] = deployment(MODEL, owner="other")
    api.lines.put_nowait(None)
    assert await api.next_change() == {}


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        (None, False),
        (event("ERROR", {"code": 410, "reason": "Expired", "message": "too old resource version"}), False),
        (event("ERROR", {"code": 500}), True),
        (b'{"type": "ADD\n', True),
        (event("ADDED", pod("b", annotations={"long": "x" * 5_000_000})), True),
    ],
    ids=["end", "gone", "error without a reason", "cut", "over the buffer"],
)
async def test_a_watch_that_ends_or_breaks_is_followed_by_a_new_list(api, caplog, line, warns):
    api.pods = [pod("c")]
    api.lines.put_nowait(line)
    assert (await api.next_change()).keys() == {"c"}
    assert ("cannot watch" in caplog.text) == warns


async def test_a_canary_has_the_weight_in_its_annotation(api):
    api.owners["new"] = owned("new", "Deployment", "chat-canary", "chat-canary-uid")
    api.owners["chat-canary"] = owned("chat-canary", KIND, "chat", "resource-uid")
    weights = {None: 0, "10": 10, "0.5": 0.5, "100": 100, "ten": 0, "": 0, "nan": 0, "-1": 0, "101": 0}
    for text, weight in weights.items():
        annotations = {} if text is None else {CANARY_WEIGHT_ANNOTATION: text}
        api.lines.put_nowait(event("MODIFIED", pod("b", "new", labels={CANARY_LABEL: "true"}, annotations=annotations)))
        endpoints = await api.next_change()
        assert (endpoints["a"].canary_weight, endpoints["b"].canary_weight) == (None, weight)


async def test_a_served_name_stands_for_the_model(api):
    api.lines.put_nowait(event("MODIFIED", pod("a", annotations={SERVED_NAME_ANNOTATION: "chat-large"})))
    assert (await api.next_change())["a"].model == "chat-large"
