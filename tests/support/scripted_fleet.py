"""The gRPC router on the test's own event loop, and scripted engines that speak through the real service."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import grpc
from prometheus_client import CollectorRegistry

from specfleet_api.generation import (
    Chat,
    Chunk,
    FinishReason,
    ModelInfo,
    Overloaded,
    Resolved,
    Unavailable,
)
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from specfleet_api.settings import GatewaySettings, address
from specfleet_gateway.grpc.service import GenerationService
from specfleet_gateway.openai.merge_streams import generate_all
from specfleet_gateway.router.admission import Admission
from specfleet_gateway.router.fleet import Endpoint, Fleet
from specfleet_gateway.router.grpc_replica import GrpcReplica
from specfleet_gateway.router.load_balancer import PrefixAwareBalancer
from specfleet_gateway.router.replica import ReplicaTimeouts
from specfleet_gateway.router.router import Router
from specfleet_gateway.telemetry.request_log import Telemetry
from tests.support.front_end import until

PAUSE_AT = 3
"""A paused engine gives a reply only this many tokens."""


class Engine:
    """Has a token for each character, and counts from 1. The number `ends_at` ends a reply."""

    def __init__(self, max_model_len=100, model="model", paused=False, ends_at=None, **report):
        self.report = pb.Report(serving=True, model=model, fingerprint=model, max_model_len=max_model_len, **report)
        self.ends_at = ends_at
        self.unpaused = asyncio.Event()
        if not paused:
            self.unpaused.set()
        self.error = None
        """Raised in place of the next token."""
        self.full = False
        self.refusals = 0
        self.requests = []
        self.reports_sent = 0

    def model(self):
        if not self.report.serving:
            raise Unavailable("draining")
        report = self.report
        return ModelInfo(report.model, report.max_model_len, report.fingerprint, adapters=dict(report.adapters))

    async def tokenize(self, prompt):
        text = "".join(prompt.texts()) if isinstance(prompt, Chat) else prompt
        return list(text.encode() if isinstance(text, str) else text)

    @asynccontextmanager
    async def generate(self, request):
        if self.full:
            self.refusals += 1
            raise Overloaded("full")
        self.requests.append(request)
        yield self._chunks(request, tuple(await self.tokenize(request.prompt)))

    async def _chunks(self, request, prompt):
        room = self.report.max_model_len - len(prompt)
        last = min(room, request.sampling.max_tokens or room)
        for number in range(len(request.generated) + 1, last + 1):
            if number > PAUSE_AT:
                await self.unpaused.wait()
                if self.error:
                    raise self.error
            reason = {last: FinishReason.LENGTH, self.ends_at: FinishReason.STOP}.get(number)
            resolved = Resolved(prompt, request.sampling, frozenset()) if number == 1 else None
            yield Chunk(
                request.id, (number,), "", len(prompt), number, reason, in_thought=number == 1, resolved=resolved
            )
            if reason:
                return

    async def Watch(self, request, context):
        while True:
            yield self.report
            self.reports_sent += 1
            await asyncio.sleep(0.01)

    async def drain(self):
        """Returns once the gateway has had many reports at which to move the requests."""
        self.report.serving = False
        enough = self.reports_sent + 15
        await until(lambda: self.reports_sent > enough)


class Gateway:
    """A router in this process, and the servers of its engines."""

    def __init__(self, stack, model, settings):
        self._stack = stack
        self.endpoints = {}
        self.servers = {}
        self.fleet = Fleet(
            model,
            settings,
            PrefixAwareBalancer(),
            partial(GrpcReplica, timeouts=ReplicaTimeouts(silence_s=60, drain_grace_s=0)),
        )
        self.admission = Admission(self.fleet, settings, CollectorRegistry(), Telemetry("test"))
        self.router = Router(self.fleet, self.admission)
        self.fleet.update({})

    async def add(self, engine, host="127.0.0.1", canary_weight=None):
        server = grpc.aio.server()
        stubs.add_GenerationServicer_to_server(GenerationService(engine), server)
        stubs.add_ReplicaServicer_to_server(engine, server)
        name = address(host, server.add_insecure_port(address(host, 0)))
        await server.start()
        self._stack.push_async_callback(server.stop, 0)
        self.servers[engine] = server
        self.endpoints[name] = Endpoint(name, model=engine.report.model, canary_weight=canary_weight)
        self.fleet.update(self.endpoints)
        await until(lambda: self.fleet.replicas[name].report.serving)
        return engine

    async def kill(self, engine):
        await self.servers[engine].stop(0)

    async def reply(self, request):
        async with self.router.generate(request) as chunks:
            return [chunk async for chunk in chunks]

    async def begin(self, request):
        """Returns the first chunks of a reply from a paused engine, and a task that adds the rest to them."""
        chunks = []

        async def read():
            async with self.router.generate(request) as stream:
                async for chunk in stream:
                    chunks.append(chunk)

        reading = asyncio.create_task(read())
        await until(lambda: len(chunks) == PAUSE_AT)
        return chunks, reading

    async def open(self, requests):
        """Keeps the choices of one request open until the test ends."""
        await self._stack.enter_async_context(generate_all(self.router, requests))


@asynccontextmanager
async def gateway(model="", **settings):
    async with AsyncExitStack() as stack:
        front = Gateway(stack, model, GatewaySettings(**settings))
        try:
            yield front
        finally:
            front.fleet.update({})
