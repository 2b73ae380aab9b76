"""The gRPC `Replica` service, which streams an engine's load and cached prefixes to the gateways."""

import asyncio
import contextlib

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ReplicaServicer
from specfleet_api.settings import EngineSettings, KvDtype
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_gateway.grpc.service import Context, authorize
from specfleet_gateway.util.auth import ApiKey

_MIN_INTERVAL_S = 0.02
"""The pause after each report, which batches changes that come in a burst."""
_HEARTBEAT_S = 0.25
"""How much longer the next report waits if nothing changes."""
_PRUNED_PER_REPORT = 1024
"""Entries of the prefix index that are checked against the cache before each report."""


class ReplicaService(ReplicaServicer):
    """Sends each watching gateway a report soon after a change, and as a heartbeat otherwise."""

    def __init__(
        self,
        generator: EngineGenerator,
        api_key: ApiKey | None,
        settings: EngineSettings,
        gateway_token: ApiKey | None = None,
    ) -> None:
        self._lossy_kv = lossy_kv(settings)
        self._generator = generator
        self._prefix_index = generator.prefix_index
        self._api_key = api_key
        self._gateway_token = gateway_token
        self._serving = False
        self._closed = False

    def set_serving(self, serving: bool) -> None:
        self._serving = serving
        self._prefix_index.wake_subscribers()

    def close(self) -> None:
        """Ends every watch."""
        self._closed = True
        self._prefix_index.wake_subscribers()

    async def Watch(self, request: pb.Empty, context: Context) -> None:  # type: ignore[override]
        from_endpoint = await authorize(context, self._api_key, self._gateway_token)
        with self._prefix_index.subscribe() as subscription:
            while not self._closed:
                self._prefix_index.prune(_PRUNED_PER_REPORT)
                report = self._load_report()
                report.knows_tenants = from_endpoint
                for digest, gained in subscription.take().items():
                    if gained:
                        report.gained.append(digest)
                    else:
                        report.lost.append(digest)
                await context.write(report)
                await asyncio.sleep(_MIN_INTERVAL_S)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(subscription.changed.wait(), _HEARTBEAT_S)

    def _load_report(self) -> pb.Report:
        engine = self._generator.engine
        if engine is None:
            return pb.Report()
        stats = engine.stats
        return pb.Report(
            serving=self._serving and not self._generator.stuck,
            model=engine.info.name,
            max_model_len=engine.info.max_model_len,
            fingerprint=engine.info.fingerprint,
            logits_fingerprint=engine.info.logits_fingerprint,
            running=stats.running,
            waiting=stats.waiting + stats.waiting_for_slot,
            kv_usage=stats.kv_usage,
            capacity_tokens=stats.prefix_tokens(stats.kv_pages + stats.host_pages),
            lossy_kv=self._lossy_kv,
            adapters=engine.adapters.info.adapters,
            pending_adapters=self._generator.pending_adapters,
        )


def lossy_kv(settings: EngineSettings) -> str:
    """Describes the KV settings that change the answer. Gateways compare the text, so it must not be reworded."""
    parts = []
    if settings.kv_dtype != KvDtype.AUTO:
        parts.append(f"dtype={settings.kv_dtype} full_layers={sorted(set(settings.full_layers))}")
    if settings.host_offload_dtype not in (KvDtype.AUTO, settings.kv_dtype):
        parts.append(f"host_dtype={settings.host_offload_dtype}")
    if settings.eviction:
        parts.append(f"eviction={settings.eviction} budget={settings.kv_budget} ratio={settings.kv_ratio}")
    return " ".join(parts)
