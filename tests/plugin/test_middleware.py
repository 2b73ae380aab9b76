"""The middleware, before an app that stands in for vLLM's. test_vllm_server.py puts it before the real one."""

import asyncio

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from specfleet_api.policy import Policy as OperatorPolicy
from specfleet_store import tenants
from specfleet_vllm.access import Secrets
from specfleet_vllm.drain import Drain
from specfleet_vllm.middleware import Middleware, PolicyIsFixed, ServerState
from specfleet_vllm.policy import Mode, Policy

KEY = {"Authorization": "Bearer key"}
TOKEN = {"Authorization": "Bearer token"}
INFERENCE = ["POST /v1/completions", "POST /v1/messages", "POST /tokenize", "POST /invocations", "GET /v1/models/"]
CONTROL = [
    "POST /v1/load_lora_adapter",
    "POST /inference/v1/abort_requests",
    "POST /v1/fault_tolerance/apply",
    "POST /scale_elastic_ep",
    "POST /collective_rpc",
    "GET /server_info",
    "DELETE /adapters/sql",
    "DELETE /v1/models",
    "POST /health",
    "POST /a/route/of/a/later/release",
]


class Server:
    """The middleware, a client of it, and a record of what it let through."""

    def __init__(self, keys=("key",), tokens=("token",), root_path="", **drain):
        self.reached = []
        self.bodies = []
        self.policies = []
        self.stopped = asyncio.Event()
        self.arrived = asyncio.Event()
        self.may_reply = asyncio.Event()
        self.engine_status = 200
        self.state = ServerState(
            Secrets("key", keys), Secrets("token", tokens), Drain(self.stopped.set, **drain), self.policies.append
        )
        self.app = Middleware(self._vllm, self.state)
        transport = httpx.ASGITransport(self.app, root_path=root_path)
        self.client = httpx.AsyncClient(transport=transport, base_url="http://pod")

    async def _vllm(self, scope, receive, send):
        self.reached.append(scope["path"])
        self.bodies.append(await Request(scope, receive).body())
        if scope.get("query_string") == b"slow":
            self.arrived.set()
            await self.may_reply.wait()
        await Response(status_code=self.engine_status)(scope, receive, send)

    async def status(self, route, headers=None, content=None):
        return (await self.client.request(*route.split(), headers=headers, content=content)).status_code

    async def start_slow_request(self):
        request = asyncio.create_task(self.status("POST /v1/completions?slow", KEY))
        await self.arrived.wait()
        return request


@pytest.mark.parametrize("route", INFERENCE)
async def test_inference_needs_the_api_key_if_there_is_one(route):
    server = Server(keys=["\ufeffkey\n", "other"])
    for headers in (None, TOKEN, {"Authorization": "Basic key"}, {"Authorization": "Bearer "}):
        assert await server.status(route, headers) == 401
    assert not server.reached
    assert await server.status(route, KEY) == 200
    assert await Server(keys=[]).status(route) == 200


@pytest.mark.parametrize("route", CONTROL)
async def test_every_other_route_needs_the_control_token_and_is_closed_without_one(route):
    server = Server()
    closed = Server(keys=[], tokens=[])
    assert await server.status(route) == 401
    assert await server.status(route, KEY) == 403
    assert await closed.status(route) == 403
    assert await closed.status(route, {"Authorization": "Bearer "}) == 403
    assert not server.reached and not closed.reached
    assert await server.status(route, TOKEN) == 200


def server_for_tenants(**options):
    """Returns it with the headers of an endpoint."""
    server = Server(**options)
    server.state.gateway_token = Secrets("token", [tenants.gateway_token("token")])
    return server, {"Authorization": f"Bearer {tenants.gateway_token('token')}"}


@pytest.mark.parametrize("keys", [["key"], []])
async def test_only_the_gateway_token_may_name_a_tenant_and_it_opens_no_control_route(keys):
    server, gateway = server_for_tenants(keys=keys)
    claim = tenants.Tenant("team/a", -3).headers()
    assert tenants.Tenant.from_headers(claim) == tenants.Tenant("team/a", -3)
    for credentials in ({}, KEY, TOKEN):
        for name, value in claim.items():
            assert await server.status("POST /v1/completions", credentials | {name: value}) == 401
    for route in (*CONTROL, "PUT /specfleet/policy", "PUT /specfleet/adapters"):
        assert await server.status(route, gateway) in (401, 403)
    for wrong in ({tenants.TENANT_HEADER: "a b"}, {tenants.TENANT_HEADER: ""}, {tenants.TENANT_PRIORITY_HEADER: "x"}):
        assert await server.status("POST /v1/completions", gateway | claim | wrong) == 400
    assert not server.reached
    assert await server.status("POST /v1/completions", gateway | claim) == 200


async def test_health_tells_only_a_caller_with_the_gateway_token_that_tenants_are_known():
    server, gateway = server_for_tenants()
    asked = [(server, gateway), (server, KEY), (Server(), gateway)]
    replies = [await each.client.get("/health", headers=headers) for each, headers in asked]
    assert [tenants.KNOWS_TENANTS_HEADER in reply.headers for reply in replies] == [True, False, False]


async def test_probes_metrics_and_a_browsers_preflight_are_open():
    server = Server()
    for route in ("GET /health", "GET /livez", "GET /metrics"):
        assert await server.status(route) == 200
    preflight = {"Origin": "http://app", "Access-Control-Request-Method": "POST"}
    assert await server.status("OPTIONS /v1/completions", preflight) == 200
    assert await server.status("OPTIONS /v1/completions") == 401
    assert await server.status("POST /v1/completions", preflight) == 401


async def test_both_probes_fail_with_the_engine():
    server = Server()
    server.engine_status = 503
    assert [await server.status("GET /health"), await server.status("GET /livez")] == [503, 503]
    assert server.reached == ["/health", "/health"]


async def test_routes_are_told_apart_under_a_root_path():
    server = Server(root_path="/llm")
    assert await server.status("POST /llm/v1/completions", KEY) == 200
    assert await server.status("POST /llm/sleep", KEY) == 403
    assert await server.status("GET /health") == 200


@pytest.mark.parametrize("route", INFERENCE[:4])
async def test_an_end_user_becomes_a_salt_on_the_routes_that_take_one(route):
    server = Server()
    await server.status(route, KEY, b'{"user": "ann"}')
    assert (b"cache_salt" in server.bodies[0]) == (route != "POST /tokenize")


async def test_a_websocket_without_the_key_is_closed():
    server = Server()
    sent = asyncio.Queue()
    await server.app({"type": "websocket", "path": "/v1/realtime", "headers": []}, None, sent.put)
    assert sent.get_nowait()["type"] == "websocket.close"
    assert not server.reached


async def test_the_operators_policy_is_taken_only_with_the_control_token():
    server = Server()
    body = OperatorPolicy(k=0, probe=True).to_json()
    assert await server.status("PUT /specfleet/policy", KEY, body) == 403
    assert await server.status("PUT /specfleet/policy", TOKEN, body) == 204
    assert server.policies == [Policy(Mode.ADAPTIVE, 0, probe=True)]


@pytest.mark.parametrize(
    "body", [b"", b"\xff", b'{"mode": "fixed", "k": 99}', b'{"mode": "fixed", "k": 1}' + b" " * 5000]
)
async def test_a_bad_policy_is_refused(body):
    server = Server()
    assert await server.status("PUT /specfleet/policy", TOKEN, body) == 400
    assert not server.policies


async def test_a_server_whose_k_is_fixed_says_why():
    def refuse(_):
        raise PolicyIsFixed("the scheduler has changed")

    server = Server()
    server.state.set_policy = refuse
    response = await server.client.put("/specfleet/policy", headers=TOKEN, content=OperatorPolicy().to_json())
    assert response.status_code == 409
    assert "the scheduler has changed" in response.json()["error"]["message"]


async def test_a_drain_refuses_new_requests_and_stops_after_the_last_running_one():
    server = Server()
    running = await server.start_slow_request()
    server.state.drain.on_signal()
    refused = await server.client.post("/v1/completions", headers=KEY)
    assert (refused.status_code, refused.headers["connection"]) == (503, "close")
    assert [await server.status(f"GET {path}") for path in ("/health", "/livez", "/metrics")] == [503, 200, 200]
    assert not server.stopped.is_set()
    server.may_reply.set()
    assert await running == 200
    assert server.stopped.is_set()


async def test_a_client_that_hangs_up_does_not_hold_the_drain():
    server = Server()
    running = await server.start_slow_request()
    server.state.drain.on_signal()
    running.cancel()
    await server.stopped.wait()
    assert running.cancelled()


@pytest.mark.parametrize(("signals", "limit_s"), [(2, None), (1, 1e-6)])
async def test_a_second_signal_or_the_limit_ends_the_drain(signals, limit_s):
    server = Server(limit_s=limit_s)
    running = await server.start_slow_request()
    for _ in range(signals):
        server.state.drain.on_signal()
    await server.stopped.wait()
    assert not running.done()
    running.cancel()


async def test_a_retiring_leader_fails_its_health_check_before_it_refuses_requests():
    server = Server(retire_s=1000)
    assert await server.status("POST /specfleet/retire", KEY) == 403
    assert await server.status("POST /specfleet/retire", TOKEN) == 202
    assert await server.status("GET /health") == 503
    assert await server.status("POST /v1/completions", KEY) == 200

    server = Server(retire_s=0)
    await server.status("POST /specfleet/retire", TOKEN)
    await server.stopped.wait()
