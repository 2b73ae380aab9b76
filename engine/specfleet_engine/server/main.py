"""The process behind `specfleet serve`: it listens, loads the model, serves, drains and exits."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
import traceback
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import grpc
from prometheus_client import CollectorRegistry, disable_created_metrics

from specfleet_api.adapters import AdapterChoice
from specfleet_api.policy import Policy
from specfleet_api.proto.specfleet_pb2_grpc import add_ControlServicer_to_server, add_ReplicaServicer_to_server
from specfleet_api.settings import (
    CONTROL_TOKEN_ENV,
    RANK_PORT,
    RETIRE_S,
    STUCK_S,
    CaptureSettings,
    EngineSettings,
    StartupError,
)
from specfleet_engine.distributed.channel import RankLost, Rendezvous
from specfleet_engine.executor.leader import Leader
from specfleet_engine.server.adapter_control import AdapterControl
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.capture import Capture
from specfleet_engine.server.control_service import ControlService, control_token, rank_key
from specfleet_engine.server.draft_control import DraftControl
from specfleet_engine.server.metrics import EngineCollector, RequestMetrics
from specfleet_engine.server.replica_service import ReplicaService
from specfleet_engine.server.target_check import TargetCheck
from specfleet_gateway.server.listeners import FrontEnd, grpc_server
from specfleet_gateway.server.signals import exit_now, first_signal
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.telemetry.tracebacks import describe, format_traceback, withhold_logged_messages
from specfleet_gateway.util.auth import ApiKey, normalize_key
from specfleet_gateway.util.gc_tuning import trim_while_idle, tune_gc
from specfleet_gateway.util.gil import share_gil
from specfleet_store.tenants import gateway_token

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine


@dataclass(frozen=True)
class ServerOptions:
    """The settings of `specfleet serve` that belong to the server and not to the engine."""

    host: str
    port: int
    grpc_port: int
    control_port: int | None
    aliases: tuple[str, ...]
    api_key: ApiKey | None = None
    rank_port: int = RANK_PORT
    draft_workers: tuple[str, ...] = ()
    log_requests: bool = False
    stuck_s: float = STUCK_S
    capture: CaptureSettings = field(default_factory=CaptureSettings)
    adapters: tuple[AdapterChoice, ...] | None = None
    """All the adapters to start with, if the settings have only those without which the start fails."""


def serve(settings: EngineSettings, policy: Policy, options: ServerOptions) -> int:
    """Serves until a signal or a failure, and returns the exit status. Raises `StartupError`."""
    share_gil()
    disable_created_metrics()  # type: ignore[no-untyped-call]
    logging.basicConfig(format="%(message)s")
    withhold_logged_messages()
    logging.getLogger("specfleet_engine").setLevel(logging.INFO)

    async def run() -> tuple[BaseException | None, bool]:
        server = _EngineServer(settings, policy, options)
        return await server.run(), server.served

    error, served = asyncio.run(run())
    if error is None:
        return 0
    if isinstance(error, StartupError):
        raise error
    return report_failure(error, served=served)


def report_failure(error: BaseException, *, served: bool) -> int:
    """Prints the cause as the last line of stderr, where the operator reads it, and returns the exit status.

    Once the process has `served`, an error's message may quote a request.
    """
    if isinstance(error, StartupError | RankLost):
        _log(f"error: {' '.join(str(error).split())}")
    elif served:
        _log(format_traceback(error))
        _log(f"error: the engine failed: {' '.join(describe(error).split())}")
    else:
        traceback.print_exception(error)
        _log(f"error: the engine failed: {error!r}")
    return error.exit_status if isinstance(error, StartupError) else 1


class _EngineServer:
    """An engine with its ports and services. Create it on the running event loop."""

    def __init__(self, settings: EngineSettings, policy: Policy, options: ServerOptions) -> None:
        self._settings = settings
        self._options = options
        self._token = _required_token(options)
        self._control: grpc.aio.Server | None = None
        self._leader: Leader | None = None
        """Coordinates the other ranks under tensor parallelism."""
        self._worker_stopping: asyncio.Future[None] = asyncio.Future()
        """Set when another rank's worker has been told to stop."""

        registry = CollectorRegistry()
        self._telemetry = Telemetry("specfleet-engine", options.log_requests)
        self._capture = Capture(options.capture, settings.model, settings.name) if options.capture.capture else None
        if self._capture:
            registry.register(self._capture)
        self._check = TargetCheck(settings.name)
        registry.register(self._check)
        self._generator = EngineGenerator(
            settings,
            load=lambda: self._check.score(_load(settings, policy, self._leader)),
            metrics=RequestMetrics(registry, settings.name),
            telemetry=self._telemetry,
            stuck_s=options.stuck_s,
            capture=self._capture,
            check=self._check,
            aliases=options.aliases,
        )
        self._generator.awaits_adapters = bool(settings.slots)
        self._adapter_control = AdapterControl(settings, self._generator, options.aliases)
        if options.adapters is not None:
            self._adapter_control.set(options.adapters)
        registry.register(self._adapter_control)
        self._draft_control = DraftControl(
            settings, self._generator, self._token, store_location=options.capture.capture
        )
        registry.register(self._draft_control)
        registry.register(EngineCollector(settings, lambda: self._generator.engine))

        endpoints_token = _gateway_token()
        self._front = FrontEnd(
            self._generator,
            registry,
            aliases=options.aliases,
            host=options.host,
            port=options.port,
            grpc_port=options.grpc_port,
            api_key=options.api_key,
            gateway_token=endpoints_token,
        )
        self._front.live_while(self._generator.check_alive)
        self._replica_service = ReplicaService(self._generator, options.api_key, settings, endpoints_token)
        add_ReplicaServicer_to_server(self._replica_service, self._front.rpc_server)

    @property
    def served(self) -> bool:
        """Whether the model has loaded, so that requests may have reached it."""
        return self._generator.loaded.done()

    async def run(self) -> BaseException | None:
        """Runs to the end, and returns the engine's error if it had one. It may exit the process instead."""
        addresses = f"{self._front.url} grpc={self._front.grpc_address}"
        if self._options.control_port is not None:
            addresses += f" control={await self._start_control(self._options.control_port)}"
        if self._settings.tensor_parallel > 1:
            self._start_leader()
        signalled = first_signal()
        await self._front.start()
        _log(f"listening on {addresses}; loading {self._settings.model}")
        self._generator.start()

        trimmer = asyncio.create_task(trim_while_idle(lambda: self.served and not self._generator.open_requests))
        await self._serve_until_stopped(addresses, signalled)
        trimmer.cancel()
        await self._drain(signalled)
        await self._close()
        self._exit_if_threads_would_block()
        return self._generator.exited.result()

    async def _start_control(self, port: int) -> str:
        """Opens the control port, and returns its address."""
        self._control, address = grpc_server(self._front.host, port, "--control-port")
        service = ControlService(self._generator, self._token, self._draft_control, self._adapter_control)
        add_ControlServicer_to_server(service, self._control)
        await self._control.start()
        return address

    def _start_leader(self) -> None:
        rendezvous = None
        if self._settings.nodes > 1:
            rendezvous = Rendezvous(self._front.host, self._options.rank_port, rank_key())
        self._leader = Leader(self._settings, rendezvous)
        self._worker_stopping = asyncio.wrap_future(self._leader.leaving)
        asyncio.wrap_future(self._leader.lost).add_done_callback(lambda lost: self._generator.fail(lost.result()))

    async def _serve_until_stopped(self, addresses: str, signalled: asyncio.Future[None]) -> None:
        """Turns ready once all has loaded. Returns at the first reason to stop, which may come before that."""
        generator = self._generator
        stops: list[asyncio.Future[Any]] = [generator.exited, signalled, self._worker_stopping]
        loaded = asyncio.create_task(self._finish_loading())
        await asyncio.wait([loaded, *stops], return_when=asyncio.FIRST_COMPLETED)
        if any(stop.done() for stop in stops):
            loaded.cancel()
            return
        if self._options.draft_workers:
            self._draft_control.use_pool(self._options.draft_workers, static=True)
        await self._set_serving(True)
        print(f"ready on {addresses}", flush=True)
        if self._leader and generator.engine and generator.engine.runner.on_gpu:
            # The event loop holds tasks weakly, and this one must last through the drain.
            self._watchdog = asyncio.create_task(fail_if_stuck(generator, self._options.stuck_s))
            stops.append(self._watchdog)
        await asyncio.wait(stops, return_when=asyncio.FIRST_COMPLETED)

    async def _finish_loading(self) -> None:
        """A replica that served without its adapters would answer 404 for names that the others serve."""
        await asyncio.shield(self._generator.loaded)
        await self._adapter_control.start()
        self._generator.awaits_adapters = False
        await self._check.passed.wait()

    async def _drain(self, signalled: asyncio.Future[None]) -> None:
        await self._set_serving(False)
        if self._worker_stopping.done() and self._generator.loaded.done():
            # This pod is not being deleted, so it stays in its Service until the readiness probe fails.
            _log("a worker has been told to stop, so this replica drains and exits")
            self._front.retire()
            stops: list[asyncio.Future[Any]] = [self._generator.exited, signalled]
            await asyncio.wait(stops, timeout=RETIRE_S, return_when=asyncio.FIRST_COMPLETED)
        if signalled.done():
            _log("draining; a second signal exits at once")
        await self._generator.drain()

    async def _set_serving(self, serving: bool) -> None:
        self._replica_service.set_serving(serving)
        await self._front.set_serving(serving)

    async def _close(self) -> None:
        self._replica_service.close()
        closing = [self._front.close()]
        if self._control:
            closing.append(self._control.stop(None))
        if self._capture:
            closing.append(asyncio.to_thread(self._capture.close))
        await asyncio.gather(*closing)
        self._draft_control.close()
        self._adapter_control.close()
        self._telemetry.close()

    def _exit_if_threads_would_block(self) -> None:
        """Exits at once wherever a normal exit would wait for a thread that may never end."""
        exited = self._generator.exited
        error = exited.result() if exited.done() else None
        if self._leader:
            # A normal exit would wait for collectives that can never complete.
            if error is not None and not isinstance(error, StartupError):
                error = self._leader.explain(error)
            self._leader.close()
            exit_now(report_failure(error, served=self.served) if error else 0)
        if self._generator.stuck and error:
            # A normal exit could wait for the step's kernel.
            exit_now(report_failure(error, served=self.served))
        if not exited.done() or ((self._draft_control.loading or self._adapter_control.loading) and not error):
            # Loading cannot be interrupted, and a normal exit would wait for its downloads.
            exit_now(0)


async def fail_if_stuck(generator: EngineGenerator, limit_s: float) -> None:
    """Fails the engine once a step has run for `limit_s`. Nothing else times out a collective inside a CUDA graph."""
    while generator.step_elapsed_s < limit_s:
        await asyncio.sleep(limit_s / 20)
    generator.fail(RankLost(f"a step has taken over {limit_s:g} s, so a rank or its link has hung"))


def _required_token(options: ServerOptions) -> str:
    """Returns the control token, or "" if no flag needs it."""
    if options.control_port is not None:
        return control_token("--control-port")
    if options.draft_workers:
        return control_token("--draft-worker")
    return ""


def _gateway_token() -> ApiKey | None:
    """Returns None if there is no control token. The engine then believes nobody who names a tenant."""
    token = normalize_key(os.environ.get(CONTROL_TOKEN_ENV, ""))
    return ApiKey(gateway_token(token)) if token else None


def _load(settings: EngineSettings, policy: Policy, leader: Leader | None = None) -> Engine:
    from specfleet_engine.core.build import load_engine  # importing torch takes seconds, so the ports open first

    tune_gc()
    engine = load_engine(settings, leader=leader)
    engine.set_policy(policy)
    return engine


def _log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
