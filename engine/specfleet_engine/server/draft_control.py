"""Changes where a server's drafts come from, and reports that on `/metrics`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.settings import DraftChoice, EngineSettings
from specfleet_engine.core.draft_swap import DraftSwap
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.metrics import engine_gauge

if TYPE_CHECKING:
    from specfleet_engine.server.draft_worker_client import DraftWorkerClient, GrpcConnection


class DraftControl(Collector):
    """Swaps an engine's own draft model, or connects it to a pool of draft workers.

    An engine keeps to whichever of the two it had first.
    """

    def __init__(
        self, settings: EngineSettings, generator: EngineGenerator, token: str, *, store_location: str | None = None
    ) -> None:
        """`store_location` is the folder or URL that holds the learned drafts."""
        self._store_location = store_location
        self._settings = settings
        self._generator = generator
        self._token = token
        self._swap: DraftSwap | None = None
        self._clients: dict[str, DraftWorkerClient] | None = None
        """By address, or None without a pool. It is only ever replaced whole, so any thread may read it."""

    @property
    def loading(self) -> bool:
        return bool(self._swap and self._swap.loading)

    def swap(self, choice: DraftChoice) -> None:
        """Starts to load another draft model. Raises `ValueError` if this engine cannot change its draft."""
        engine = self._generator.engine
        if engine and engine.verifier.hidden_states:
            raise ValueError("an engine with a trained head cannot change its draft; start a new one")
        if not (engine and engine.draft_loader) or self._clients is not None:
            raise ValueError("an engine with a draft pool cannot change its draft model")
        if self._swap is None:
            self._swap = DraftSwap(
                engine.draft_loader,
                self._settings.draft_choice,
                self._generator.between_steps,
                store_location=self._store_location,
            )
        self._swap.request(choice)

    def use_pool(self, addresses: Sequence[str], static: bool = False) -> None:
        """Connects to these workers and to no others. `static` addresses come from flags, and are never given up."""
        # These import torch, which must wait until the ports are open.
        from specfleet_engine.server.draft_worker_client import DraftWorkerClient
        from specfleet_engine.speculation.remote.proposer import RemoteProposer

        engine = self._generator.engine
        if engine is None or self._settings.draft or self._swap:
            raise ValueError("an engine with a draft model of its own cannot use a pool")
        if self._clients is None:
            proposer = RemoteProposer(self._connections, engine.runner.costs, engine.stats)
            self._generator.between_steps(lambda engine: engine.set_draft(proposer))
        previous = self._open_clients()
        clients = {}
        for address in addresses:
            if address in previous:
                clients[address] = previous.pop(address)
            elif address not in clients:
                clients[address] = DraftWorkerClient(address, self._token, engine.tokenizer, static)
        self._clients = clients
        for client in previous.values():
            client.close()

    def close(self) -> None:
        if self._swap:
            self._swap.close()
        for client in self._open_clients().values():
            client.close()

    def collect(self) -> Iterator[Metric]:
        engine = self._generator.engine
        if engine is None:
            return
        gauge = partial(engine_gauge, self._settings.name)
        current = self._swap.current if self._swap else self._settings.draft_choice
        attempt = self._swap.attempt if self._swap else None
        if engine.draft_loader and current:
            yield gauge(names.DRAFT, "The draft model in force.", 1, **_labels(current))
        if attempt:
            labels = _labels(attempt.choice) | {"error": attempt.error}
            yield gauge(names.DRAFT_SWAP, "The draft model that is loading, or has failed to.", 1, **labels)
        if self._clients is not None:
            yield gauge(names.DRAFT_POOL, "The draft workers.", 1, workers=",".join(self._open_clients()))
            yield gauge(names.DRAFT_WORKERS, "Draft workers that are connected.", len(self._connections()))

    def _open_clients(self) -> dict[str, DraftWorkerClient]:
        return {address: client for address, client in (self._clients or {}).items() if not client.closed.is_set()}

    def _connections(self) -> list[GrpcConnection]:
        connections = [client.connection for client in (self._clients or {}).values()]
        return [connection for connection in connections if connection]


def _labels(choice: DraftChoice) -> dict[str, str]:
    return {
        "model": choice.model,
        "revision": choice.revision or "",
        "quantization": str(choice.quantization),
        "learned": choice.learned,
    }
