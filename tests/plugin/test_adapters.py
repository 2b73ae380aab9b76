"""The plugin's list of adapters, before a loader that stands in for vLLM's. test_vllm_server.py has the real one."""

import asyncio
from collections import defaultdict

import httpx
import pytest
from starlette.responses import Response

from specfleet_vllm.access import Secrets
from specfleet_vllm.adapters import Adapters, Choice
from specfleet_vllm.drain import Drain
from specfleet_vllm.failures import StartupError, TryAgain
from specfleet_vllm.middleware import Middleware, ServerState
from tests.support.front_end import until

TOKEN = {"Authorization": "Bearer token"}


class Server:
    """A load ends when the test gives its model a result. The app behind the middleware always answers 200."""

    def __init__(self, *first, **options):
        self.results = defaultdict(asyncio.Future)
        self.offered = {}
        self.adapters = Adapters(self, first, **options)
        state = ServerState(Secrets("key"), Secrets("token", ["token"]), Drain(print), print, adapters=self.adapters)
        self.client = httpx.AsyncClient(
            transport=httpx.ASGITransport(Middleware(Response(), state)), base_url="http://pod"
        )
        self.adapters.start(None)

    def attach(self, vllm_app):
        pass

    async def load(self, choice):
        return await asyncio.shield(self.results[choice.model])

    def offer(self, name, adapter):
        self.offered[name] = adapter

    async def put(self, headers=TOKEN, **models):
        listed = [{"name": name, "model": model} for name, model in models.items()]
        return (await self.client.put("/specfleet/adapters", json=listed, headers=headers)).status_code

    async def status_of(self, model):
        return (await self.client.post("/v1/completions", json={"model": model})).status_code

    async def health(self):
        return (await self.client.get("/health")).status_code

    def states(self):
        return {(each["name"], each["model"], each["state"]) for each in self.adapters.series()}


async def test_a_server_is_ready_once_it_has_the_present_list_and_each_adapter_has_had_a_try():
    server = Server(Choice("old", "org/old"), list_wait_s=60)
    server.results["org/old"].set_result("old weights")
    await until(lambda: server.offered)
    assert (await server.health(), await server.put(headers={}, sql="org/sql")) == (503, 403)
    assert await server.put(sql="org/sql", bad="org/bad", away="org/away") == 204
    server.results["org/bad"].set_exception(StartupError("it is a pickle"))
    server.results["org/away"].set_exception(TryAgain("the hub is down"))
    await until(lambda: ("away", "org/away", "retrying") in server.states())
    assert (await server.health(), await server.status_of("sql")) == (503, 503)
    server.results["org/sql"].set_result("sql weights")
    await until(lambda: server.adapters.ready)
    assert server.offered == {"old": None, "sql": "sql weights"}
    assert [await server.status_of(name) for name in ("sql", "bad", "away")] == [200, 200, 503]
    assert await server.health() == 200


@pytest.mark.parametrize(("error", "status"), [(StartupError("it is gone"), 78), (TryAgain("the hub is down"), 75)])
async def test_a_server_stops_if_it_cannot_load_an_adapter_that_the_others_serve(error, status):
    stopped = asyncio.Event()
    server = Server(Choice("sql", "org/sql"), required={"sql"}, stop=stopped.set)
    server.results["org/sql"].set_exception(error)
    await stopped.wait()
    assert (server.adapters.failure, await server.health()) == ((status, f"cannot load adapter sql: {error}"), 503)


async def test_a_version_serves_until_its_successor_has_loaded_and_one_that_is_overtaken_never_does():
    server = Server(Choice("sql", "v1"))
    server.results["v1"].set_result(1)
    await until(lambda: server.adapters.ready)
    await server.put(sql="v2")
    assert server.states() == {("sql", "v1", "loaded"), ("sql", "v2", "loading")}
    assert (await server.health(), await server.status_of("sql")) == (200, 200)
    await server.put(sql="v3")
    server.results["v3"].set_result(3)
    await until(lambda: server.offered == {"sql": 3})
    server.results["v2"].set_result(2)
    await server.put(sql="v3")
    assert (server.offered, server.states()) == ({"sql": 3}, {("sql", "v3", "loaded")})


@pytest.mark.parametrize(
    "body", ["5", '["sql"]', '[{"name": "a@1", "model": "x"}]', '[{"name": "a", "model": 1}]', "["]
)
async def test_a_malformed_list_is_refused(body):
    response = await Server().client.put("/specfleet/adapters", content=body, headers=TOKEN)
    assert response.status_code == 400 and "is not a list such as" in response.text
