"""Pods exchange their tenants' usage over real connections. The clock is simulated."""

import asyncio
from dataclasses import dataclass

import aiohttp
import pytest
from fastapi import FastAPI

from specfleet_gateway.endpoint.peers import ACCOUNTS_PATH, SILENCE_S, PeerExchange
from specfleet_gateway.endpoint.quota import Quotas
from specfleet_gateway.server.http_server import HttpServer
from specfleet_gateway.server.listeners import bind
from specfleet_gateway.server.port_limits import PortLimits

BURST = 3000


@dataclass
class Pod:
    quotas: Quotas
    exchange: PeerExchange
    address: str

    @property
    def balance(self):
        return self.quotas.accounts()["batch"].balance_tokens

    def spend(self, tokens):
        with self.quotas.reserve("batch", tokens) as reservation:
            reservation.used(tokens)


@dataclass
class Pair:
    first: Pod
    second: Pod
    session: aiohttp.ClientSession
    clock: list[float]

    async def poll(self):
        for pod in (self.first, self.second):
            await pod.exchange.poll(self.session)


@pytest.fixture
async def pair():
    clock = [0.0]
    pods = []
    servers = []
    for _ in range(2):
        quotas = Quotas(lambda: clock[0])
        quotas.configure({"batch": 60_000})
        exchange = PeerExchange(quotas, "peer-t0ken", lambda: clock[0])
        app = FastAPI()
        exchange.add_route(app)
        listener = bind("127.0.0.1", 0, "--admin-port")
        pods.append(Pod(quotas, exchange, f"127.0.0.1:{listener.getsockname()[1]}"))
        servers.append(HttpServer(app, listener, PortLimits()))
        servers[-1].start()
    for pod in pods:
        pod.exchange.update(each.address for each in pods)
    async with aiohttp.ClientSession() as session:
        yield Pair(*pods, session, clock)
    await asyncio.gather(*(server.close() for server in servers))


async def test_each_pod_pays_once_for_what_either_served(pair):
    await pair.poll()
    pair.first.spend(1000)
    pair.second.spend(500)
    await pair.poll()
    await pair.poll()
    assert pair.first.balance == pair.second.balance == BURST - 1500


async def test_a_new_pod_takes_over_a_debt(pair):
    pair.first.spend(10_000)
    await pair.poll()
    await pair.poll()
    assert pair.first.balance == pair.second.balance == BURST - 10_000


async def test_pods_that_cannot_hear_each_other_split_the_rate_until_they_can(pair, caplog):
    await pair.poll()
    pair.second.exchange.token = "another"
    pair.clock[0] += SILENCE_S
    await pair.poll()
    assert "even share" in caplog.text
    assert "peer-t0ken" not in caplog.text
    pair.first.spend(BURST + 5000)
    pair.second.spend(BURST + 5000)
    pair.clock[0] += 10
    assert pair.first.balance == pair.second.balance == 0

    pair.second.exchange.token = "peer-t0ken"
    await pair.poll()
    pair.clock[0] += 1
    assert pair.first.balance == pair.second.balance == 1000


@pytest.mark.parametrize(("token", "sent"), [("peer-t0ken", ""), ("peer-t0ken", "Bearer wrong"), ("", "Bearer ")])
async def test_usage_is_closed_without_the_token(pair, token, sent):
    pair.first.exchange.token = token
    async with pair.session.get(
        f"http://{pair.first.address}{ACCOUNTS_PATH}", headers={"authorization": sent}
    ) as reply:
        assert (reply.status, await reply.read()) == (403, b"")
