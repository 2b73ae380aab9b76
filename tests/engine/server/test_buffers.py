"""An engine runs only a fixed way ahead of a client, and a slow client still gets the whole, same reply."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest
from prometheus_client import CollectorRegistry

from specfleet_api import metrics
from specfleet_api.generation import Overloaded, Request, Sampling
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import add_ReplicaServicer_to_server
from specfleet_api.settings import EngineSettings, GatewaySettings
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.bounded_executor import BoundedExecutor
from specfleet_engine.server.metrics import RequestMetrics
from specfleet_engine.server.replica_service import ReplicaService
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Endpoint, Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import PrefixAwareBalancer
from specfleet_gateway.router.router import Router
from specfleet_gateway.server.port_limits import PortLimits
from specfleet_gateway.telemetry.request_log import Telemetry
from tests.support.engine import build
from tests.support.front_end import SMALL_WINDOW, receive, serving, until

BUFFER_BYTES = 40_000
"""About nine tokens with 20 alternatives each."""


@pytest.fixture(scope="module")
def engine(tiny):
    return build(tiny.target, kv_size="8Mi")


@asynccontextmanager
async def generating(engine, buffer_bytes=BUFFER_BYTES, registry=None, **settings):
    request_metrics = RequestMetrics(registry or CollectorRegistry(), "model")
    settings = EngineSettings("model", **settings)
    generator = EngineGenerator(settings, lambda: engine, request_metrics, buffer_bytes=buffer_bytes)
    generator.start()
    await generator.loaded
    try:
        yield generator
    finally:
        await generator.drain()


def long_request(name="a", caller="", **sampling):
    sampling = {"max_tokens": 60, "ignore_eos": True, "logprobs": 20, "seed": 1} | sampling
    return Request(name, "Once upon a time", Sampling(**sampling), caller=caller)


def summary(chunks):
    return (
        [token for chunk in chunks for token in chunk.token_ids],
        [logprob.token for chunk in chunks for logprob in (*chunk.prompt_logprobs, *chunk.logprobs)],
        "".join(chunk.text for chunk in chunks),
        {(chunk.request_id, chunk.prompt_tokens) for chunk in chunks},
        chunks[-1].completion_tokens,
    )


async def read_all(chunks):
    return [chunk async for chunk in chunks]


async def read_lazily(engine, chunks):
    """Takes each chunk only once the engine has nothing to do."""
    taken = []
    await until(lambda: not engine.busy)
    async for chunk in chunks:
        taken.append(chunk)
        await until(lambda: not engine.busy)
    return taken


@pytest.mark.parametrize(
    "sampling",
    [
        {"prompt_logprobs": True, "frequency_penalty": 1, "stop": ("no such text",)},
        {"schema": json.dumps({"type": "string", "minLength": 500})},
    ],
)
async def test_a_slow_reader_gets_the_reply_of_a_fast_one(engine, sampling):
    request = long_request(**sampling)
    async with generating(engine, buffer_bytes=1 << 30) as generator, generator.generate(request) as chunks:
        expected = summary(await read_all(chunks))
    async with generating(engine) as generator, generator.generate(request) as chunks:
        assert summary(await read_lazily(engine, chunks)) == expected


async def test_a_slow_reader_without_a_seed_keeps_one_and_is_counted_once(engine):
    def counters():
        return engine.stats.prompt_tokens, engine.stats.prefix_queries

    seeds = []
    prepare = engine.prepare
    before = counters()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "prepare", lambda request: (seeds.append(request.sampling.seed), prepare(request))[1])
        async with generating(engine) as generator, generator.generate(long_request(seed=None)) as chunks:
            slow = await read_lazily(engine, chunks)
    assert counters() == tuple(count + slow[0].prompt_tokens for count in before)
    async with generating(engine, 1 << 30) as generator, generator.generate(long_request(seed=seeds[-1])) as chunks:
        assert summary(await read_all(chunks)) == summary(slow)
    assert len(seeds) > 1


async def test_a_slow_reader_keeps_its_prompt_when_the_tokenizer_would_give_another(engine, monkeypatch):
    """A chat template that writes the date does so at midnight."""
    encode = engine.tokenizer.encode
    async with generating(engine, 1 << 30) as generator, generator.generate(long_request()) as chunks:
        expected = summary(await read_all(chunks))
    async with generating(engine) as generator, generator.generate(long_request()) as chunks:
        monkeypatch.setattr(engine.tokenizer, "encode", lambda prompt: encode(prompt) + [7] * isinstance(prompt, str))
        assert summary(await read_lazily(engine, chunks)) == expected


async def test_a_suspended_request_gives_up_its_place_and_waits_for_one_to_go_on(tiny):
    async def read(request):
        async with generator.generate(request) as chunks:
            async for _ in chunks:
                started.set()

    def refusals():
        return sum(
            each.value for family in registry.collect() for each in family.samples if each.name == metrics.REFUSED
        )

    engine = build(tiny.target, kv_size="8Mi", max_sequences=1)
    added = []
    add = engine.add
    engine.add = lambda sequence: (added.append(sequence.id), add(sequence))
    registry = CollectorRegistry()
    started = asyncio.Event()
    async with (
        generating(engine, 400_000, registry, max_sequences=1, max_queue=0) as generator,
        generator.generate(long_request(max_tokens=300)) as chunks,
    ):
        await until(lambda: not engine.busy)
        other = asyncio.create_task(read(long_request("other", max_tokens=2000, logprobs=None)))
        await started.wait()
        reading = asyncio.create_task(read_all(chunks))
        await until(lambda: len(added) > 3)  # It has been turned away, and asks again.
        other.cancel()
        assert summary(await reading)[-1] == 300
    assert refusals() == 0


async def test_a_drain_waits_for_a_suspended_request(engine):
    async with generating(engine) as generator, generator.generate(long_request(max_tokens=300)) as chunks:
        await until(lambda: not engine.busy)
        drain = asyncio.create_task(generator.drain())
        assert [chunk async for chunk in chunks][-1].completion_tokens == 300
        assert not drain.done()
    await drain


@pytest.mark.parametrize("kind", ["http", "grpc"])
async def test_an_unread_stream_stops_the_work_and_is_disconnected(engine, kind):
    sampling = {"max_tokens": 2000, "ignore_eos": True, "logprobs": 20}
    before = engine.stats.generation_tokens
    async with generating(engine) as generator, serving(generator, limits=PortLimits(stalled_s=0.5)) as clients:
        if kind == "http":
            unread = await clients.post_unread(prompt="Once", stream=True, **sampling)
        else:
            request = pb.GenerateRequest(text="Once", sampling=pb.Sampling(**sampling))
            unread = clients.generation(SMALL_WINDOW).Generate(request)
        await until(lambda: engine.stats.generation_tokens > before)
        await until(lambda: not generator.open_requests)
        assert engine.stats.generation_tokens - before < 1500
        if kind == "http":
            assert b"[DONE]" not in await receive(unread)
        else:
            with pytest.raises(grpc.RpcError, match="not read in time"):
                [reply async for reply in unread]


@asynccontextmanager
async def routing(generator, limits, registry):
    """Yields a gateway's router, in front of an engine's port with these limits."""

    def add_services(server):
        add_ReplicaServicer_to_server(replica_service, server)

    fleet = Fleet("", GatewaySettings(), PrefixAwareBalancer(), GrpcReplica)
    replica_service = ReplicaService(generator, None, EngineSettings("model"))
    replica_service.set_serving(True)
    async with serving(generator, add_services=add_services, limits=limits) as clients:
        fleet.update({"engine": Endpoint(clients.front.grpc_address)})
        await until(fleet.serving)
        await fleet.synced.wait()
        yield Router(fleet, Admission(fleet, GatewaySettings(), registry, Telemetry("gateway")))
        fleet.update({})
        replica_service.close()


async def test_a_gateway_carries_on_a_reply_that_the_engine_ended_as_unread(engine):
    request = long_request(max_tokens=400)
    registry = CollectorRegistry()
    async with generating(engine) as generator:
        async with generator.generate(request) as chunks:
            expected = summary(await read_all(chunks))
        async with (
            routing(generator, PortLimits(stalled_s=0.5), registry) as router,
            router.generate(request) as chunks,
        ):
            await until(lambda: not generator.open_requests)
            assert summary(await read_all(chunks)) == expected
    assert registry.get_sample_value(metrics.RESUMED) >= 1


async def test_a_gateway_loses_no_request_when_the_engine_ends_its_idle_calls(engine):
    """The pauses put requests before, at and after the end of the call that the last one left."""
    request = long_request(max_tokens=2)
    replies = []
    async with (
        generating(engine) as generator,
        routing(generator, PortLimits(message_s=0.05), CollectorRegistry()) as router,
    ):
        for pause_ms in (0, 100, *range(44, 54)):
            await asyncio.sleep(pause_ms / 1000)
            async with router.generate(request) as chunks:
                replies.append(summary(await read_all(chunks)))
    assert replies == [replies[0]] * 12 and replies[0][-1] == 2


async def test_one_callers_choices_do_not_take_the_last_place_from_another(engine):
    async def admit(name, caller):
        request = long_request(name, caller, max_tokens=2000, logprobs=None)
        await stack.enter_async_context(generator.generate(request))

    async with generating(engine, 1 << 30, max_sequences=2, max_queue=2) as generator, AsyncExitStack() as stack:
        outcomes = await asyncio.gather(
            *(admit(f"choice-{number}", "heavy") for number in range(5)),
            *(admit(f"other-{number}", "") for number in range(4)),
            return_exceptions=True,
        )
    assert [isinstance(outcome, Overloaded) for outcome in outcomes] == [False] * 4 + [True] + [False] * 3 + [True]


async def test_callers_take_turns_at_the_tokenizer():
    def job(name):
        may_run.wait()
        order.append(name)

    executor = BoundedExecutor("test", threads=1, max_jobs=128)
    may_run = threading.Event()
    order = []
    jobs = [asyncio.create_task(executor.run(lambda: job("long"), "heavy")) for _ in range(128)]
    jobs.append(asyncio.create_task(executor.run(lambda: job("short"), "light")))
    await asyncio.sleep(0)
    may_run.set()
    await asyncio.gather(*jobs)
    assert order.index("short") == 1


async def test_a_tenant_that_fills_the_tokenizers_queue_holds_up_no_other():
    executor = BoundedExecutor("test", threads=2, max_jobs=4, spare_threads=1)
    may_run = threading.Event()
    flood = [asyncio.create_task(executor.run(may_run.wait, tenant="batch")) for _ in range(5)]
    try:
        assert [await executor.run(lambda: 1, tenant="chat") for _ in range(2)] == [1, 1]
        with pytest.raises(Overloaded):
            await flood.pop()
    finally:
        may_run.set()
    await asyncio.gather(*flood)
