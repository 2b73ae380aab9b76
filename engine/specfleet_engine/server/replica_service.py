"""The gRPC `Replica` service: an engine's load, and the prompts that its cache holds, for gateways to route by."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ReplicaServicer
from specfleet_gateway.grpc.service import Context, authorize
from specfleet_gateway.util.auth import ApiKey
from specfleet_gateway.util.prefix_hash import PrefixHashes

if TYPE_CHECKING:
    from specfleet_engine.kv.pool import PageKey
    from specfleet_engine.scheduling.sequence import Sequence
    from specfleet_engine.server.async_engine import EngineGenerator

_LEAST_GAP_S, _MOST_GAP_S = 0.02, 0.25
_SWEPT_FOR_A_REPORT = 1024


class _News:
    """What one gateway has yet to hear: for each digest, whether it was gained."""

    def __init__(self, digests: dict[int, bool]) -> None:
        self.digests, self.urgent = digests, asyncio.Event()

    def add(self, digest: int, gained: bool) -> None:
        if self.digests.pop(digest, None) is None:  # or the two cancel out
            self.digests[digest] = gained


class PrefixIndex:
    """Ties each mark of a prompt to the page at about its place, and holds the mark for as long as the page lasts."""

    def __init__(self, cached: Callable[[PageKey], bool]) -> None:
        self._cached, self._keys = cached, OrderedDict[int, "PageKey"]()
        self._readers: list[_News] = []

    def note(self, marks: PrefixHashes, sequence: Sequence) -> None:
        table = sequence.kv
        for end, digest in marks.digests.items():
            pages = min(end * sequence.prompt_tokens // marks.size_bytes // table.page_tokens, len(table.keys))
            if pages:
                if digest not in self._keys:
                    self._tell(digest, gained=True)
                self._keys[digest] = table.keys[pages - 1]
        self.sweep(2 * len(marks.digests))

    def sweep(self, count: int) -> None:
        for _ in range(min(count, len(self._keys))):
            digest, key = self._keys.popitem(last=False)
            if self._cached(key):
                self._keys[digest] = key
            else:
                self._tell(digest, gained=False)

    def wake(self) -> None:
        for news in self._readers:
            news.urgent.set()

    @contextlib.contextmanager
    def followed(self) -> Iterator[_News]:
        self._readers.append(news := _News(dict.fromkeys(self._keys, True)))
        try:
            yield news
        finally:
            self._readers.remove(news)

    def _tell(self, digest: int, gained: bool) -> None:
        for news in self._readers:
            news.add(digest, gained)
        self.wake()


class ReplicaService(ReplicaServicer):
    def __init__(self, generator: EngineGenerator, api_key: ApiKey | None) -> None:
        self._generator, self._api_key = generator, api_key
        self._serving = self._closed = False

    def set_serving(self, serving: bool) -> None:
        self._serving = serving
        self._generator.holdings.wake()

    def close(self) -> None:
        self._closed = True
        self._generator.holdings.wake()

    async def Watch(self, request: pb.Empty, context: Context) -> None:  # type: ignore[override]
        await authorize(context, self._api_key)
        with self._generator.holdings.followed() as news:
            while not self._closed:
                self._generator.holdings.sweep(_SWEPT_FOR_A_REPORT)
                report, digests, news.digests = self._report(), news.digests, {}
                news.urgent.clear()
                for digest, gained in digests.items():
                    (report.gained if gained else report.lost).append(digest)
                await context.write(report)
                await asyncio.sleep(_LEAST_GAP_S)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.urgent.wait(), _MOST_GAP_S)

    def _report(self) -> pb.Report:
        if (engine := self._generator.engine) is None:
            return pb.Report()
        stats, info = engine.stats, engine.info
        return pb.Report(
            serving=self._serving and not self._generator.stuck,
            model=info.name,
            max_model_len=info.max_model_len,
            fingerprint=info.fingerprint,
            running=stats.running,
            waiting=stats.waiting,
            kv_usage=stats.kv_usage,
            capacity_tokens=(stats.kv_pages + stats.host_pages) * stats.kv_page_tokens,
        )
