"""Where a server's drafts come from, as `Control` changes it and as `/metrics` shows it."""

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
    from specfleet_engine.server.draft_worker.client import DraftWorkerClient, Stream


class DraftControl(Collector):
    """An engine has a model of its own or a pool, and keeps to the kind that it first had."""

    def __init__(self, settings: EngineSettings, generator: EngineGenerator, token: str) -> None:
        self._settings, self._generator, self._token = settings, generator, token
        self._swap: DraftSwap | None = None
        self._dialers: dict[str, DraftWorkerClient] | None = None

    @property
    def loading(self) -> bool:
        return bool(self._swap and self._swap.turn.locked())

    def swap(self, choice: DraftChoice) -> None:
        engine = self._generator.engine
        if engine and engine.target.states:
            raise ValueError("an engine with a trained head cannot change its draft; start a new one")
        if not (engine and engine.drafts) or self._dialers is not None:
            raise ValueError("an engine with several ranks, or with a draft pool, cannot change its draft model")
        self._swap = self._swap or DraftSwap(engine.drafts, self._settings.draft_choice, self._generator.between_steps)
        self._swap.request(choice)

    def use_pool(self, addresses: Sequence[str], lasting: bool = False) -> None:
        from specfleet_engine.server.draft_worker.client import (
            DraftWorkerClient,  # these import torch, which must wait for the ports to open
        )
        from specfleet_engine.speculation.remote.proposer import RemoteProposer

        engine = self._generator.engine
        if engine is None or self._settings.draft or self._swap:
            raise ValueError("an engine with a draft model of its own cannot use a pool")
        if self._dialers is None:
            remote = RemoteProposer(self._streams, engine.target.runner.costs, engine.stats)
            self._generator.between_steps(lambda engine: engine.set_draft(remote))
        old = self._open_dialers()
        self._dialers = {
            address: old.pop(address)
            if address in old
            else DraftWorkerClient(address, self._token, engine.tokenizer, lasting)
            for address in addresses
        }
        for dialer in old.values():
            dialer.close()

    def close(self) -> None:
        for dialer in self._open_dialers().values():
            dialer.close()

    def collect(self) -> Iterator[Metric]:
        if (engine := self._generator.engine) is None:
            return
        gauge = partial(engine_gauge, self._settings.model)
        in_force, attempt = (self._swap.in_force, self._swap.attempt) if self._swap else (None, None)
        if engine.drafts and (choice := in_force if self._swap else self._settings.draft_choice):
            yield gauge(names.DRAFT, "The draft model in force.", 1, **_labels(choice))
        if attempt:
            labels = _labels(attempt.choice) | {"error": attempt.error}
            yield gauge(names.DRAFT_SWAP, "The draft model that is loading, or has failed to.", 1, **labels)
        if self._dialers is not None:
            yield gauge(names.DRAFT_POOL, "The draft workers.", 1, workers=",".join(self._open_dialers()))
            yield gauge(names.DRAFT_WORKERS, "Draft workers that are connected.", len(self._streams()))

    def _open_dialers(self) -> dict[str, DraftWorkerClient]:
        return {address: dialer for address, dialer in (self._dialers or {}).items() if not dialer.closed.is_set()}

    def _streams(self) -> list[Stream]:
        """Any thread may ask, since the dialers are only ever replaced whole."""
        return [stream for dialer in (self._dialers or {}).values() if (stream := dialer.stream)]


def _labels(choice: DraftChoice) -> dict[str, str]:
    return {"model": choice.model, "revision": choice.revision or "", "quantization": str(choice.quantization)}
