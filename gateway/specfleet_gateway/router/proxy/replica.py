"""The gateway's HTTP connections to one engine, which it polls for its health, its load and its models."""

import asyncio
import contextlib
import re
import socket
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from yarl import URL

from specfleet_api import metrics
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.router.replica import Replica, ReplicaTimeouts
from specfleet_store.tenants import KNOWS_TENANTS_HEADER, NO_TENANT, Tenant

_POLLS_WHILE_DOWN = 4
"""An engine that does not serve is polled this many times as often, since requests may be held for it."""
_MODELS_S = 10
"""How often the list of models is read again. An adapter that `/metrics` reports has it read at once."""
_KEEP_ALIVE_S = 2
"""Shorter than the 5 s after which vLLM closes an idle connection, so that no request is sent on a closing one."""
_TCP_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
"""A connection to a node that has gone gets no reset. These end it after 25 s."""
_LOAD_METRICS = (metrics.RUNNING, metrics.WAITING, metrics.KV_USAGE)
_DRAFT_SAMPLE = re.compile(rf"\n{metrics.DRAFT}{{(.*)}}")
_ADAPTER_SAMPLE = re.compile(rf"\n{metrics.ADAPTER}{{.*")
_LOAD_SAMPLE = re.compile(rf"\n({'|'.join(_LOAD_METRICS)})(?:\{{.*\}})? ([0-9][0-9.e+-]*)")
"""Prometheus's own parser would take a hundred times as long over vLLM's page."""


class HttpReplica(Replica):
    """A vLLM server, or a bundled engine on its HTTP port."""

    def __init__(
        self,
        name: str,
        address: str,
        on_serving: Callable[[Replica], None],
        *,
        authorization: str = "",
        timeouts: ReplicaTimeouts | None = None,
        needs_tenants: bool = False,
    ) -> None:
        super().__init__(name, address, on_serving, needs_tenants=needs_tenants)
        self._timeouts = timeouts or ReplicaTimeouts()
        self.models: dict[str, dict[str, Any]] = {}
        """The entries of its `/v1/models` by their ids, as last read. The first is the target's own name."""
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S, socket_factory=probing_socket),
            headers={"authorization": authorization} if authorization else None,
            skip_auto_headers=("accept-encoding", "content-type", "user-agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=self._timeouts.silence_s),
        )
        self._models_due = 0.0
        self._adapter_samples: list[str] = []
        self._closed = False
        self._watcher = asyncio.create_task(self._watch())

    @property
    def is_bundled(self) -> bool:
        return any(card.get("owned_by") == "specfleet" for card in self.models.values())

    def url(self, target: str) -> URL:
        """`target` is a path with its query, already encoded."""
        return URL(f"http://{self.address}{target}", encoded=True)

    def answers_to(self, model: str) -> bool:
        return model in self.models or super().answers_to(model)

    def close(self) -> None:
        """Its connections stay until their requests end, since a slow client may have the end of a reply to read."""
        self._closed = True

    async def wait_closed(self) -> None:
        await self._watcher

    async def is_healthy(self) -> bool:
        """Asks now. That tells a request's own error from the engine's drain or death."""
        return await self._has("/health")

    async def stores(self, response_id: str, tenant: Tenant) -> bool:
        return await self._has(f"/v1/responses/{quote(response_id, safe='', errors='replace')}", tenant)

    async def _has(self, path: str, tenant: Tenant = NO_TENANT) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with (
                asyncio.timeout(self._timeouts.silence_s),
                self.session.get(self.url(path), headers=tenant.headers()) as response,
            ):
                return response.status == HTTPStatus.OK
        return False

    async def _watch(self) -> None:
        heard_at = time.monotonic()
        async with self.session:
            while self.inflight or not self._closed:
                try:
                    async with asyncio.timeout(self._timeouts.silence_s):
                        await self._poll()
                    heard_at = time.monotonic()
                except TimeoutError:
                    self._mark_down(f"it has been silent for {self._timeouts.silence_s} s")
                    if time.monotonic() - heard_at > self._timeouts.abandon_s:
                        self._migrate_all()
                    else:
                        self._migrate_where_possible()
                await asyncio.sleep(self._timeouts.poll_s / (1 if self.report.serving else _POLLS_WHILE_DOWN))

    async def _poll(self) -> None:
        try:
            self._apply_report(await self._read_report())
        except aiohttp.ClientResponseError as error:
            self._mark_down(f"{error.request_info.url.path} answers {error.status}")
        except TimeoutError:  # Some of aiohttp's errors are timeouts too.
            raise
        except aiohttp.ClientError as error:
            self._mark_down(type(error).__name__)
        except (ValueError, LookupError, TypeError):
            self._mark_down("its /v1/models or /metrics cannot be read")

    async def _read_report(self) -> pb.Report:
        async with self._get("/health") as response:
            knows_tenants = KNOWS_TENANTS_HEADER in response.headers
        async with self._get("/metrics") as response:
            page = "\n" + await response.text(errors="replace")
        adapter_samples = _ADAPTER_SAMPLE.findall(page)
        if not self.report.serving or adapter_samples != self._adapter_samples or time.monotonic() > self._models_due:
            async with self._get("/v1/models") as response:
                cards = (await response.json())["data"]
            self.models = {card["id"]: card for card in cards}
            self._models_due = time.monotonic() + _MODELS_S
            self._adapter_samples = adapter_samples
        draft = _DRAFT_SAMPLE.search(page)
        self.draft = draft[1] if draft else ""
        samples = _LOAD_SAMPLE.findall(page)
        running, waiting, kv_usage = (
            [float(value) for name, value in samples if name == metric] for metric in _LOAD_METRICS
        )
        card, *_ = self.models.values()
        return pb.Report(
            serving=True,
            knows_tenants=knows_tenants,
            model=card["id"],
            max_model_len=card.get("max_model_len") or 0,
            running=int(sum(running)),
            waiting=int(sum(waiting)),
            kv_usage=max(kv_usage, default=0),
            adapters={name: "" for name, each in self.models.items() if each.get("parent")},
        )

    def _get(self, path: str) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self.session.get(self.url(path), raise_for_status=True)


def probing_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, _ = address_info
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_PROBES.items():
        with contextlib.suppress(AttributeError, OSError):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
