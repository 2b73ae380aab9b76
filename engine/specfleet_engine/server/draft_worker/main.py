"""The life of a draft worker's process. It has nothing to drain: a target that loses it only decodes more slowly."""

from __future__ import annotations

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.proto.specfleet_pb2_grpc import add_DraftingServicer_to_server
from specfleet_api.settings import STUCK_S, DraftQuantization, EngineSettings, address
from specfleet_engine.server.control_service import control_token
from specfleet_engine.server.draft_worker.convert import KEEPALIVE
from specfleet_engine.server.draft_worker.service import DraftingService
from specfleet_engine.server.main import GIL_SWITCH_S, report_failure
from specfleet_gateway.server.listeners import bind, grpc_server
from specfleet_gateway.server.signals import exit_now, first_signal
from specfleet_gateway.util.gc_tuning import tune_gc

if TYPE_CHECKING:
    from specfleet_engine.speculation.remote.worker import DraftWorker


def load(
    settings: EngineSettings, quantization: DraftQuantization, target: str | None, revision: str | None
) -> DraftWorker:
    """With a `target`, it first checks the draft against that model's tokenizer."""
    from specfleet_engine.checkpoint.hub import fetch
    from specfleet_engine.loader.source import check_same_tokens
    from specfleet_engine.speculation.remote.worker import (
        DraftWorker,  # importing torch takes seconds, so the ports open first
    )
    from specfleet_engine.tokenizer.tokenizer import Tokenizer

    tune_gc()
    if target:
        wanted = [(target, revision), (settings.model, settings.revision)]
        check_same_tokens(*(Tokenizer(fetch(*model, weights=False)) for model in wanted))
    return DraftWorker.load(settings, quantization)


async def serve(
    load: Callable[[], DraftWorker], host: str, port: int, grpc_port: int, stuck_s: float = STUCK_S
) -> NoReturn:
    sys.setswitchinterval(GIL_SWITCH_S)
    logging.basicConfig(format="%(message)s")
    service, listener = DraftingService(control_token("specfleet draft")), bind(host, port, "--port")
    server, grpc_address = grpc_server(listener.getsockname()[0], grpc_port, "--grpc-port", KEEPALIVE)
    add_DraftingServicer_to_server(service, server)
    runner = web.AppRunner(_application(service, stuck_s), access_log=None)
    await runner.setup()
    await asyncio.gather(server.start(), web.SockSite(runner, listener).start())
    addresses = f"http://{address(*listener.getsockname()[:2])} grpc={grpc_address}"
    print(f"listening on {addresses}; loading the draft", file=sys.stderr, flush=True)
    work = asyncio.ensure_future(
        asyncio.to_thread(service.work, load, lambda: print("ready on", addresses, flush=True))
    )
    await asyncio.wait([work, first_signal()], return_when=asyncio.FIRST_COMPLETED)
    exit_now(report_failure(error) if work.done() and (error := work.exception()) else 0)


def _application(service: DraftingService, stuck_s: float) -> web.Application:
    registry = CollectorRegistry()
    registry.register(_Figures(service))

    async def answer(request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return web.Response(body=generate_latest(registry), headers={"Content-Type": "text/plain; version=0.0.4"})
        stuck = (began := service.step_began) is not None and time.monotonic() - began > stuck_s
        return web.Response(status=200 if not stuck and (service.drafter or request.path == "/livez") else 503)

    app = web.Application()
    app.add_routes(web.get(path, answer) for path in ("/health", "/livez", "/metrics"))
    return app


class _Figures(Collector):
    def __init__(self, service: DraftingService) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        if drafter := self._service.drafter:
            yield GaugeMetricFamily(names.WORKER_TARGETS, "Engines that are connected.", self._service.targets)
            yield GaugeMetricFamily(names.WORKER_SEQUENCES, "Sequences that it keeps.", len(drafter.sequences))
            yield GaugeMetricFamily(names.WORKER_KV_USAGE, "The share of KV pages that they hold.", drafter.pool.usage)
            yield CounterMetricFamily(names.WORKER_SECONDS, "Time spent in drafting and reading.", drafter.busy_seconds)
