"""The gateway for vLLM on the test's own event loop, and scripted servers with vLLM's routes behind it."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import httpx
import openai
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client import CollectorRegistry

from specfleet_api import metrics
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Endpoint, Fleet
from specfleet_gateway.router.proxy.app import proxy_ports
from specfleet_gateway.router.proxy.replica import HttpReplica
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_gateway.server.port_limits import PortLimits
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.auth import ApiKey
from tests.support.front_end import until
from tests.support.waiting import PATIENCE_S

ENGINE = web.RequestKey("engine")
"""Under this key, a request holds the `ScriptedVllm` that got it."""


def sse(document):
    name = f"event: {document['type']}\n" if "type" in document else ""
    return f"{name}data: {json.dumps(document)}\n\n".encode()


async def open_stream(request, *events):
    response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
    await response.prepare(request)
    for event in events:
        await response.write(event)
    return response


async def answer_ok(request):
    return web.json_response({"ok": True})


class ScriptedVllm:
    """Answers the gateway's polls as vLLM does, and every other request with `answer`."""

    def __init__(self, answer=answer_ok, model="model", max_model_len=100):
        self.answer = answer
        self.draft = None
        self.adapters = []
        self.card = {"id": model, "object": "model", "owned_by": "vllm", "max_model_len": max_model_len}
        self.healthy = True
        self.awake = asyncio.Event()
        """While it is clear, polls get no answer."""
        self.awake.set()
        self.waiting = 0
        self.requests = []
        app = web.Application(client_max_size=0)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self.server = TestServer(app, host="127.0.0.1")

    @property
    def address(self):
        return f"127.0.0.1:{self.server.port}"

    async def _handle(self, request):
        await self.awake.wait()
        if request.path == "/health":
            return web.Response(status=200 if self.healthy else 503)
        if request.path == "/v1/models":
            adapters = [{"id": name, "object": "model", "parent": self.card["id"]} for name in self.adapters]
            return web.json_response({"object": "list", "data": [self.card, *adapters]})
        if request.path == "/metrics":
            labels = '{engine="0",model_name="model"}'
            page = f"{metrics.WAITING}{labels} {self.waiting:.1f}\n{metrics.WAITING}_by_reason{labels} 99.0\n"
            if self.draft:
                page += f'{metrics.DRAFT}{{model="{self.draft}"}} 1.0\n'
            page += "".join(f'{metrics.ADAPTER}{{name="{name}",state="loaded"}} 1.0\n' for name in self.adapters)
            return web.Response(text=page)
        await request.read()
        self.requests.append(request)
        request[ENGINE] = self
        return await self.answer(request)


class FirstBalancer:
    """Takes the replicas in the order in which they were added, so that a test knows which gets a request."""

    def choose(self, replicas, hashes):
        return replicas[0]


class Proxy:
    """A running gateway, with clients for it."""

    def __init__(self, stack, balancer, api_key, timeouts, settings):
        self._stack = stack
        self.endpoints = {}
        self.registry = CollectorRegistry()
        connect = partial(HttpReplica, authorization=f"Bearer {api_key}" if api_key else "", timeouts=timeouts)
        self.fleet = Fleet("model", settings, balancer, connect)
        self.fleet.update({})
        self.ports = proxy_ports(
            self.fleet,
            Admission(self.fleet, settings, self.registry, Telemetry("test")),
            self.registry,
            aliases=["alias"],
            host="127.0.0.1",
            port=0,
            grpc_port=0,
            api_key=ApiKey(api_key) if api_key else None,
            limits=PortLimits(),
        )
        self.http = httpx.AsyncClient(base_url=self.ports.url, timeout=PATIENCE_S, trust_env=False, verify=False)

    @property
    def openai(self):
        transport = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        self._stack.push_async_callback(transport.aclose)
        return openai.AsyncOpenAI(base_url=f"{self.ports.url}/v1", api_key="key", max_retries=0, http_client=transport)

    def metric(self, name, **labels):
        return self.registry.get_sample_value(name, labels)

    async def add(self, *arguments, canary_weight=None, **options):
        engine = ScriptedVllm(*arguments, **options)
        await self._stack.enter_async_context(engine.server)
        self._stack.callback(engine.awake.set)
        await self.connect(engine.address, canary_weight)
        return engine

    async def connect(self, address, canary_weight=None):
        self.endpoints[address] = Endpoint(address, canary_weight=canary_weight)
        self.fleet.update(self.endpoints)
        await until(lambda: self.fleet.replicas[address].report.serving)

    async def close(self):
        await self.http.aclose()
        await self.ports.close()
        replicas = list(self.fleet.replicas.values())
        self.fleet.update({})
        await asyncio.gather(*(replica.wait_closed() for replica in replicas))


@asynccontextmanager
async def proxy(balancer=None, api_key=None, silence_s=PATIENCE_S, abandon_s=PATIENCE_S, **settings):
    timeouts = ReplicaTimeouts(silence_s=silence_s, poll_s=0.05, abandon_s=abandon_s)
    async with AsyncExitStack() as stack:
        front = Proxy(stack, balancer or FirstBalancer(), api_key, timeouts, GatewaySettings(**settings))
        await front.ports.start()
        try:
            yield front
        finally:
            await front.close()
