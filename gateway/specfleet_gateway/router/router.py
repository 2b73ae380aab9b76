"""The fleet as a `Generator`."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from specfleet_api import metrics as names
from specfleet_api.generation import Chunk, InvalidRequest, ModelInfo, Origin, Overloaded, Prompt, Request, Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import GatewaySettings
from specfleet_api.util.quantity import format_bytes
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.grpc.convert import write_prompt, write_request, write_tokens
from specfleet_gateway.router.fleet import Fleet
from specfleet_gateway.router.routed_request import RoutedRequest
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.prefix_hash import PrefixHashes, hash_prefixes

MAX_OPEN_BYTES = 128 << 20
"""Of all open requests together. Each is kept until it ends, in case it must resume."""
_NO_MARKS = PrefixHashes({}, 0)


class Router:
    def __init__(
        self, fleet: Fleet, settings: GatewaySettings, registry: CollectorRegistry, telemetry: Telemetry
    ) -> None:
        self._fleet, self._settings, self._telemetry = fleet, settings, telemetry
        self._open = self._open_bytes = 0
        self._draining = False
        for name, text, read in (
            (names.HELD, "Requests that wait for a replica.", lambda: fleet.held),
            (names.OPEN, "Requests in progress, the held ones too.", lambda: self._open),
            (names.REPLICAS, "Replicas that can take a request.", lambda: len(fleet.serving())),
        ):
            Gauge(name, text, registry=registry).set_function(read)
        self._ended = Counter(names.ENDED, "Requests that have ended.", ["outcome"], registry=registry)
        self._ended.labels("stop")
        self._resumed = Counter(names.RESUMED, "Times that a reply went on on another replica.", registry=registry)

    def model(self) -> ModelInfo:
        if self._draining:
            raise Unavailable("the gateway is shutting down; try another")
        if not (self._fleet.useful.is_set() and (model := self._fleet.model).name):
            raise Unavailable("the gateway has yet to reach its replicas; try again shortly")
        return model

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        message = pb.Relayed(request=write_request(request))
        if request.model in ((model := self._fleet.model).name, *model.others):  # an alias takes any replica
            message.request.model = request.model
        if request.sampling.seed is None:
            message.request.sampling.seed = secrets.randbits(63)
        marks = hash_prefixes(request.prompt, request.cache_salt)
        with self._journey("request", request.origin, message, marks, message.ByteSize()) as journey:
            await journey.open()
            yield journey.chunks(request.id)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return list((await self._ask("Tokenize", write_prompt(prompt))).ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((await self._ask("Detokenize", write_tokens(token_ids, "tokens"))).text)

    async def drain(self) -> None:
        self._draining = True
        while self._open:
            await asyncio.sleep(0.05)

    async def _ask(self, method: str, message: pb.GenerateRequest | pb.Tokens) -> Any:
        with self._journey(method.lower(), Origin(), pb.Relayed(), _NO_MARKS, message.ByteSize()) as journey:
            return await journey.ask(method, message)

    @contextlib.contextmanager
    def _journey(
        self, name: str, origin: Origin, message: pb.Relayed, marks: PrefixHashes, size_bytes: int
    ) -> Iterator[RoutedRequest]:
        self._open += 1
        self._open_bytes += size_bytes
        try:
            with self._telemetry.record(name, origin) as record:
                journey = RoutedRequest(self._fleet, message, marks, record)
                try:
                    self._check(size_bytes)
                    yield journey
                finally:
                    journey.leave()
                    record.facts["resumes"] = journey.resumes
                    self._resumed.inc(journey.resumes)
        finally:
            self._open -= 1
            self._open_bytes -= size_bytes
            self._ended.labels(record.outcome).inc()

    def _check(self, size_bytes: int) -> None:
        self.model()
        if size_bytes > MAX_REQUEST_BYTES:
            raise InvalidRequest("body", f"the request is over the limit of {format_bytes(MAX_REQUEST_BYTES)}")
        if self._open > self._settings.max_streams:
            raise Overloaded(f"the gateway has {self._settings.max_streams} open requests; try again shortly")
        if self._open_bytes > MAX_OPEN_BYTES:
            raise Overloaded(f"the gateway holds {format_bytes(MAX_OPEN_BYTES)} of prompts; try again shortly")
