"""The router's own rules, over gRPC to scripted engines."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client import CollectorRegistry

from specfleet_api.generation import Chat, Message, Overloaded, Request, Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_api.settings import GatewaySettings
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Endpoint, Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import PrefixAwareBalancer
from specfleet_gateway.router.router import Router
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.prefix_hash import hash_request


@asynccontextmanager
async def routed(generate, replicas=1, **settings):
    async def watch(request, context):
        while True:  # The gateway gives up on an engine that falls silent.
            yield pb.Report(serving=True, model="model", fingerprint="f")
            await asyncio.sleep(1)

    async def relay(requests, context):
        await generate((await anext(requests)).request, context)

    server = grpc.aio.server()
    engine = SimpleNamespace(
        Relay=relay, Watch=watch, Generate=None, Tokenize=None, Detokenize=None, NameTokens=None, DescribeTokenizer=None
    )
    stubs.add_GenerationServicer_to_server(engine, server)
    stubs.add_ReplicaServicer_to_server(engine, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    fleet = Fleet("model", GatewaySettings(**settings), PrefixAwareBalancer(), GrpcReplica)
    fleet.update({str(number): Endpoint(address) for number in range(replicas)})
    while len(fleet.serving()) < replicas:
        await asyncio.sleep(0.01)
    try:
        yield Router(fleet, Admission(fleet, GatewaySettings(**settings), CollectorRegistry(), Telemetry("test")))
    finally:
        fleet.update({})
        await server.stop(0)


async def admit(context):
    await context.write(pb.GenerateReply())


async def test_a_request_without_a_seed_is_given_one_that_it_keeps():
    seen = []

    async def generate(request, context):
        seen.append((request.sampling.HasField("seed") and request.sampling.seed, list(request.generated)))
        reason = "stop" * (len(seen) % 5 == 0)
        await context.write(pb.GenerateReply(token_ids=[len(seen)], fingerprint="f", finish_reason=reason))

    async with routed(generate, 2) as router:
        for _ in range(2):
            async with router.generate(Request("a", "Once")) as chunks:
                assert len([chunk async for chunk in chunks]) == 5
    assert seen[:5] == [(seen[0][0], list(range(1, number))) for number in range(1, 6)]
    assert seen[0][0] and seen[5][0] not in (False, seen[0][0])


async def test_a_request_that_brings_engines_down_is_not_taken_to_them_all():
    calls = []

    async def generate(request, context):
        calls.append(request)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "the engine has failed")

    async with routed(generate, 8) as router:
        with pytest.raises(Unavailable, match="3 replicas in a row have failed"):
            await router.generate(Request("a", "Once")).__aenter__()
    assert len(calls) == 3


async def test_what_a_client_does_not_read_stays_on_the_engine():
    written = Counter()

    async def generate(request, context):
        await admit(context)
        for _ in range(10_000):
            await context.write(pb.GenerateReply(token_ids=[1], text="x" * 1000))
            written[request.text] += 1
        await context.write(pb.GenerateReply(finish_reason="stop"))

    async with routed(generate) as router, router.generate(Request("a", "slow")) as slow:
        await anext(slow)
        async with router.generate(Request("b", "quick")) as quick:
            assert len([chunk async for chunk in quick]) == 10_001
    assert written["slow"] < 200


@pytest.mark.parametrize(
    ("prompt", "fit", "message"),
    [("a", 40, "40 open requests"), ("a" * 4_000_000, 33, "128Mi")],
    ids=["number", "bytes"],
)
async def test_open_requests_are_bounded_in_number_and_in_bytes(prompt, fit, message):
    async def generate(request, context):
        await admit(context)
        await asyncio.Future()

    async with routed(generate, max_streams=40) as router:
        for _ in range(2):
            async with AsyncExitStack() as stack:
                for _ in range(fit):
                    await stack.enter_async_context(router.generate(Request("a", prompt)))
                with pytest.raises(Overloaded, match=message):
                    await stack.enter_async_context(router.generate(Request("a", prompt)))


class CachingReplica:
    """A replica that keeps all that it is sent."""

    def __init__(self, **report):
        self.report = pb.Report(capacity_tokens=20_000, **report)
        self.prefixes = set()
        self.load = 0


def route(balancer, replicas, *turns):
    hashes = hash_request(Request("", Chat(tuple(Message("user", turn) for turn in turns))))
    chosen = balancer.choose(replicas, hashes)
    chosen.prefixes.update(hashes.digests.values())
    return replicas.index(chosen)


def test_conversations_with_one_system_prompt_spread_out_and_stay_put():
    balancer = PrefixAwareBalancer()
    replicas = [CachingReplica() for _ in range(3)]
    system = "Be helpful. " * 100
    homes = [
        [route(balancer, replicas, system, *[f"Talk {conversation}. " * 120] * turns) for conversation in range(24)]
        for turns in range(1, 5)
    ]
    assert homes[1:] == homes[:-1] and min(Counter(homes[0]).values()) >= 4 and len(set(homes[0])) == 3


def test_a_new_replica_takes_new_conversations_and_leaves_the_others_where_they_are():
    balancer = PrefixAwareBalancer()
    replicas = [CachingReplica()]
    for conversation in range(20):
        route(balancer, replicas, f"Talk {conversation}. " * 120)
    replicas.append(CachingReplica())
    assert {route(balancer, replicas, f"Talk {conversation}. " * 160) for conversation in range(20)} == {0}
    assert {route(balancer, replicas, f"Talk {conversation}. " * 120) for conversation in range(20, 30)} == {1}


def test_a_hot_prefix_spills_over():
    balancer = PrefixAwareBalancer()
    replicas = [CachingReplica() for _ in range(3)]
    for _ in range(60):
        replicas[route(balancer, replicas, "Hot. " * 2000)].load += 1
    assert max(replica.load for replica in replicas) <= 26


@pytest.mark.parametrize("report", [{"kv_usage": 0.95}, {"waiting": 3}])
def test_a_saturated_replica_is_passed_over_unless_all_are(report):
    balancer = PrefixAwareBalancer()
    saturated = CachingReplica(**report)
    assert route(balancer, [saturated], "Hot. " * 2000) == 0
    assert route(balancer, [saturated, CachingReplica()], "Hot. " * 2000) == 1
