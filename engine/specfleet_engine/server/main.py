"""The life of a serving process: listen, load, serve, drain, exit."""

from __future__ import annotations

import asyncio
import logging
import sys
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, disable_created_metrics

from specfleet_api.policy import Policy
from specfleet_api.proto.specfleet_pb2_grpc import add_ControlServicer_to_server, add_ReplicaServicer_to_server
from specfleet_api.settings import EXIT_CANNOT_START, RANK_PORT, RETIRE_S, STUCK_S, EngineSettings, StartupError
from specfleet_engine.distributed.channel import RankLost, Rendezvous
from specfleet_engine.executor.leader import Leader
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.control_service import ControlService, control_token, rank_key
from specfleet_engine.server.draft_control import DraftControl
from specfleet_engine.server.metrics import EngineCollector, RequestMetrics
from specfleet_engine.server.replica_service import ReplicaService
from specfleet_gateway.server.listeners import FrontEnd, grpc_server
from specfleet_gateway.server.signals import exit_now, first_signal
from specfleet_gateway.telemetry.request_log import Telemetry
from specfleet_gateway.util.auth import ApiKey
from specfleet_gateway.util.gc_tuning import tune_gc

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine

GIL_SWITCH_S = 0.0005
"""The step thread gives up the GIL in every kernel. Python's default lets a busy event loop keep it 5 ms each time."""


@dataclass(frozen=True)
class Endpoints:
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


def serve(settings: EngineSettings, policy: Policy, endpoints: Endpoints) -> int:
    """Serves until a signal or a failure, and returns the exit status. Raises `StartupError`."""
    sys.setswitchinterval(GIL_SWITCH_S)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    logging.basicConfig(format="%(message)s")
    logging.getLogger("specfleet_engine").setLevel(logging.INFO)
    error = asyncio.run(_serve(settings, policy, endpoints))
    if error is None:
        return 0
    if isinstance(error, StartupError):
        raise error
    return report_failure(error)


def report_failure(error: BaseException) -> int:
    if isinstance(error, StartupError | RankLost):
        _say(f"error: {' '.join(str(error).split())}")
    else:
        traceback.print_exception(error)
        _say(f"error: the engine failed: {error!r}")
    return EXIT_CANNOT_START if isinstance(error, StartupError) else 1


async def _serve(settings: EngineSettings, policy: Policy, endpoints: Endpoints) -> BaseException | None:
    token = None if endpoints.control_port is None else control_token()
    token = control_token("--draft-worker") if endpoints.draft_workers else token
    registry, telemetry = CollectorRegistry(), Telemetry("specfleet-engine", endpoints.log_requests)
    metrics = RequestMetrics(registry, settings.model)
    generator = EngineGenerator(
        settings, lambda: _load(settings, policy, leader), metrics, telemetry, endpoints.stuck_s
    )
    registry.register(drafts := DraftControl(settings, generator, token or ""))
    registry.register(EngineCollector(settings, lambda: generator.engine))

    front = FrontEnd(
        generator, registry, endpoints.aliases, endpoints.host, endpoints.port, endpoints.grpc_port, endpoints.api_key
    )
    front.live_while(generator.check_alive)
    add_ReplicaServicer_to_server(reports := ReplicaService(generator, endpoints.api_key), front.rpc_server)
    addresses = f"{front.url} grpc={front.grpc_address}"
    control = None
    if token is not None and endpoints.control_port is not None:
        control, address = grpc_server(front.host, endpoints.control_port, "--control-port")
        add_ControlServicer_to_server(ControlService(generator, token, drafts), control)
        await control.start()
        addresses += f" control={address}"

    leader, leaving = None, asyncio.Future[None]()
    if settings.tensor_parallel > 1:
        rendezvous = Rendezvous(front.host, endpoints.rank_port, rank_key()) if settings.nodes > 1 else None
        leader = Leader(settings, rendezvous)
        leaving = asyncio.wrap_future(leader.leaving)
        asyncio.wrap_future(leader.lost).add_done_callback(lambda lost: generator.fail(lost.result()))

    signalled = first_signal()
    await front.start()
    _say(f"listening on {addresses}; loading {settings.model}")
    generator.start()

    endings: list[asyncio.Future[Any]] = [generator.exited, signalled, leaving]
    await asyncio.wait([generator.loaded, *endings], return_when=asyncio.FIRST_COMPLETED)
    if not any(ending.done() for ending in endings):
        if endpoints.draft_workers:
            drafts.use_pool(endpoints.draft_workers, lasting=True)
        reports.set_serving(True)
        await front.set_serving(True)
        print(f"ready on {addresses}", flush=True)
        if leader and generator.engine and generator.engine.target.runner.on_gpu:
            endings.append(asyncio.create_task(fail_if_stuck(generator, endpoints.stuck_s)))
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)

    reports.set_serving(False)
    await front.set_serving(False)
    if leaving.done() and generator.loaded.done():
        _say("a worker has been told to stop, so this replica drains and exits")
        front.retire()
        await asyncio.wait(endings[:2], timeout=RETIRE_S, return_when=asyncio.FIRST_COMPLETED)
    if signalled.done():
        _say("draining; a second signal exits at once")
    await generator.drain()
    reports.close()
    await asyncio.gather(front.close(), *([control.stop(None)] if control else []))
    drafts.close()
    telemetry.close()
    if leader:
        error = generator.exited.result() if generator.exited.done() else None
        error = error if error is None or isinstance(error, StartupError) else leader.explain(error)
        leader.close()
        exit_now(report_failure(error) if error else 0)  # A normal exit would wait for exchanges that can never end.
    if generator.stuck and (error := generator.exited.result()):
        exit_now(report_failure(error))  # A normal exit could wait for the step's kernel.
    if not generator.exited.done() or (drafts.loading and not generator.exited.result()):
        exit_now(0)  # Loading cannot be interrupted, and a normal exit would wait for its downloads.
    return generator.exited.result()


async def fail_if_stuck(generator: EngineGenerator, limit_s: float) -> None:
    """For several GPUs, where nothing else times an exchange inside a graph."""
    while generator.stepping_s < limit_s:
        await asyncio.sleep(limit_s / 20)
    generator.fail(RankLost(f"a step has taken over {limit_s:g} s, so a rank or its link has hung"))


def _load(settings: EngineSettings, policy: Policy, leader: Leader | None = None) -> Engine:
    from specfleet_engine.core.build import load_engine  # importing torch takes seconds, so the ports open first

    tune_gc()
    engine = load_engine(settings, leader=leader)
    engine.set_policy(policy)
    return engine


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
