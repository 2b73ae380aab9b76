"""An endpoint on the test's own event loop, with scripted or real engines behind it."""

import json
import socket
from contextlib import AsyncExitStack
from itertools import count

import httpx
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from specfleet_api import metrics
from specfleet_api.endpoint_config import key_digest, parse_config
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.endpoint.main import EndpointOptions, running
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_store.tenants import KNOWS_TENANTS_HEADER, USAGE_PATH, gateway_token
from tests.support.front_end import until
from tests.support.proxy import ScriptedVllm
from tests.support.server import TOKEN
from tests.support.waiting import PATIENCE_S

GATEWAY_TOKEN = gateway_token(TOKEN)
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
_reserved_sockets = []


def closed_address():
    """Returns an address that refuses connections. It stays bound, so that no server can be given its port."""
    reserved = socket.socket()
    reserved.bind(("127.0.0.1", 0))
    _reserved_sockets.append(reserved)
    return f"127.0.0.1:{reserved.getsockname()[1]}"


NOWHERE = closed_address()


async def answer_with_usage(request):
    return web.json_response({"choices": [], "usage": USAGE})


def tenant(name, **fields):
    """Its key is NAME-key."""
    return {"name": name, "keyDigests": [key_digest(f"{name}-key")]} | fields


def key_of(name):
    return {"authorization": f"Bearer {name}-key"}


def vllm(name, *engines, **fields):
    addresses = [getattr(engine, "address", engine) for engine in engines]
    return {"name": name, "runtime": "vLLM", "engines": addresses, "gatewayToken": GATEWAY_TOKEN} | fields


def bundled(name, *engines, **fields):
    addresses = [getattr(engine, "grpc_address", engine) for engine in engines]
    return {"name": name, "engines": addresses, "gatewayToken": GATEWAY_TOKEN} | fields


class TenantVllm(ScriptedVllm):
    """One that says that it keeps tenants apart, and tells no usage after a request has ended."""

    def __init__(self, answer, token=GATEWAY_TOKEN, **options):
        super().__init__(answer, **options)
        self.token = token

    async def _handle(self, request):
        if request.path.startswith(USAGE_PATH):
            return web.Response(status=404)
        response = await super()._handle(request)
        if request.path == "/health" and request.headers.get("authorization") == f"Bearer {self.token}":
            response.headers[KNOWS_TENANTS_HEADER] = "true"
        return response


class RunningEndpoint:
    def __init__(self, stack, started, path):
        self.state = started.state
        self.url = started.url
        self.admin_url = started.admin_url
        self.path = path
        self.stop = stack.aclose
        self.http = httpx.AsyncClient(base_url=self.url, timeout=PATIENCE_S, trust_env=False, verify=False)

    async def post(self, path="/v1/completions", by="a", headers=None, **body):
        return await self.http.post(path, json=body, headers=key_of(by) | (headers or {}))

    def stream(self, path="/v1/completions", by="a", **body):
        return self.http.stream("POST", path, json=body | {"stream": True}, headers=key_of(by))

    def configure(self, *deployments, **fields):
        """Applies a config at once, without the wait for the file."""
        self.state.configure(parse_config(config_text(*deployments, **fields).encode()))

    async def serves(self, name, replicas=1):
        await until(lambda: len(self.state.catalog.members[name].backend.fleet.serving()) == replicas)

    async def idle(self):
        await until(lambda: not self.state.surroundings.shares.requests.total)

    async def used_tokens(self):
        """Returns the prompt and the reply tokens of all requests, once they have ended."""
        await self.idle()
        return [await self.metric(name) for name in (metrics.ENDPOINT_PROMPT_TOKENS, metrics.ENDPOINT_REPLY_TOKENS)]

    async def metric(self, name, **labels):
        """Returns the sum of the samples that have these labels."""
        page = await self.http.get(f"{self.admin_url}/metrics")
        samples = [sample for family in text_string_to_metric_families(page.text) for sample in family.samples]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


def config_text(*deployments, **fields):
    return json.dumps({"deployments": deployments, "tenants": [tenant("a"), tenant("b")]} | fields)


class Lab:
    """Starts endpoints and scripted engines, and stops them on leaving."""

    def __init__(self, folder):
        self._folder = folder
        self._numbers = count()
        self._stack = AsyncExitStack()
        self._engines = AsyncExitStack()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
        await self._engines.aclose()

    async def engine(self, answer=answer_with_usage, **options):
        engine = TenantVllm(answer, **options)
        await self._engines.enter_async_context(engine.server)
        return engine

    async def endpoint(self, *deployments, settings=None, tls=None, **fields):
        """Returns once every engine serves, but those at `NOWHERE`. The tenants are `a` and `b`, unless given."""
        path = self._folder / f"endpoint-{next(self._numbers)}.json"
        path.write_text(config_text(*deployments, **fields))
        timeouts = ReplicaTimeouts(silence_s=PATIENCE_S, poll_s=0.05)
        options = EndpointOptions(path, port=0, admin_port=0, tls=tls, replica_timeouts=timeouts)
        own = await self._stack.enter_async_context(AsyncExitStack())
        started = await own.enter_async_context(running(GatewaySettings(**settings or {}), options, Telemetry("test")))
        endpoint = RunningEndpoint(own, started, path)
        self._stack.push_async_callback(endpoint.http.aclose)
        for each in deployments:
            await endpoint.serves(each["name"], len(set(each["engines"]) - {NOWHERE}))
        return endpoint
