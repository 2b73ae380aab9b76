"""Keeps the LoRA adapters that a server offers in step with a list, and reports that on `/metrics`."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.adapters import AdapterChoice, AdapterState
from specfleet_api.settings import EngineSettings, StartupError, TransientStartupError
from specfleet_engine.server.async_engine import EngineGenerator

if TYPE_CHECKING:  # these import torch, and a server opens its ports first
    from specfleet_engine.core.adapter_library import AdapterLibrary
    from specfleet_engine.loader.peft_adapter import AdapterWeights

log = logging.getLogger(__name__)

_THREADS = 4
"""How many adapters load at once, so that one slow download holds up no other."""
_LAST_RETRY_S = 300
_ERROR_CHARS = 1000


@dataclass
class _Attempt:
    """An adapter that is wanted, and has yet to load."""

    choice: AdapterChoice
    state: AdapterState = AdapterState.LOADING
    error: str = ""
    task: asyncio.Task[None] | None = None


class AdapterControl(Collector):
    """Loads, replaces and removes adapters while the engine steps. It belongs to the event loop."""

    def __init__(
        self, settings: EngineSettings, generator: EngineGenerator, aliases: Collection[str], first_retry_s: float = 5
    ) -> None:
        """The wait before a failed adapter is tried again doubles from `first_retry_s`."""
        self._settings = settings
        self._generator = generator
        self._base_names = {settings.name, *aliases}
        self._first_retry_s = first_retry_s
        self._wanted: Sequence[AdapterChoice] = settings.adapters
        self._library: AdapterLibrary | None = None
        self._serving: dict[str, AdapterChoice] = {}
        self._attempts: dict[str, _Attempt] = {}
        self._settled = asyncio.Event()
        """Set while every wanted adapter has had its first try."""
        self._executor = ThreadPoolExecutor(_THREADS, "adapter")
        self._reads: set[Future[AdapterWeights]] = set()
        for choice in settings.adapters:
            self._check_name(choice)

    @property
    def loading(self) -> bool:
        """Whether a thread is at work, which cannot be interrupted."""
        return not all(read.done() for read in self._reads)

    def set(self, choices: Sequence[AdapterChoice]) -> None:
        """Starts to make these the engine's adapters. One that is replaced serves until its successor has loaded."""
        if choices and not self._settings.slots:
            raise ValueError("this engine has no room for adapters; start it with --adapter-slots")
        self._wanted = choices
        if self._library:
            self._follow(self._library)

    async def start(self) -> None:
        """Call it once the model has loaded. It returns when each adapter has loaded or failed."""
        assert self._generator.engine
        self._library = self._generator.engine.adapters
        self._serving = {choice.name: choice for choice in self._settings.adapters}
        self._follow(self._library)
        await self._settled.wait()

    def close(self) -> None:
        for attempt in self._attempts.values():
            assert attempt.task
            attempt.task.cancel()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def collect(self) -> Iterator[Metric]:
        labels = ["model_name", "name", "model", "revision", "state", "error"]
        family = GaugeMetricFamily(names.ADAPTER, "Each LoRA adapter, and whether it has loaded.", labels=labels)
        loaded = [_Attempt(choice, AdapterState.LOADED) for choice in self._serving.values()]
        for each in (*loaded, *self._attempts.values()):
            choice = each.choice
            values = [self._settings.name, choice.name, choice.model, choice.revision or "", each.state, each.error]
            family.add_metric(values, 1)
        if family.samples:
            yield family

    def _follow(self, library: AdapterLibrary) -> None:
        wanted = {choice.name: choice for choice in self._wanted}
        for name in self._serving.keys() - wanted.keys():
            library.offer(name, None)
            del self._serving[name]
            log.info("Removed adapter %s.", name)
        for name, attempt in list(self._attempts.items()):
            if attempt.task and attempt.choice != wanted.get(name):
                attempt.task.cancel()
                del self._attempts[name]
        for name, choice in wanted.items():
            if self._serving.get(name) != choice and name not in self._attempts:
                self._attempts[name] = _Attempt(choice)
                self._attempts[name].task = asyncio.create_task(self._load(library, self._attempts[name]))
        self._publish()

    async def _load(self, library: AdapterLibrary, attempt: _Attempt) -> None:
        choice = attempt.choice
        delay_s = self._first_retry_s
        while True:
            read = self._executor.submit(self._read, library, choice)
            self._reads.add(read)
            try:
                adapter = await asyncio.wrap_future(read)
                break
            except Exception as error:  # Whatever one adapter's files cause, the engine must serve on.
                self._note_failure(attempt, error)
            finally:
                self._reads = {each for each in self._reads if not each.done()}
            del read  # Its error's traceback holds the adapter's tensors.
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LAST_RETRY_S)
        library.offer(choice.name, adapter)
        self._serving[choice.name] = choice
        del self._attempts[choice.name]
        log.info("Loaded adapter %s.", choice)
        self._publish()

    def _read(self, library: AdapterLibrary, choice: AdapterChoice) -> AdapterWeights:
        from specfleet_engine.loader.peft_adapter import fetch_adapter

        self._check_name(choice)
        return library.read(fetch_adapter(choice))

    def _check_name(self, choice: AdapterChoice) -> None:
        if choice.name in self._base_names:
            raise StartupError(f"{choice.name} names the base model; give the adapter another name")

    def _note_failure(self, attempt: _Attempt, error: Exception) -> None:
        cause = " ".join((str(error) if isinstance(error, StartupError) else repr(error)).split())[:_ERROR_CHARS]
        if cause != attempt.error:
            log.warning("Cannot load adapter %s: %s", attempt.choice.name, cause)
        attempt.state = AdapterState.RETRYING if isinstance(error, TransientStartupError) else AdapterState.FAILED
        attempt.error = cause
        self._publish()

    def _publish(self) -> None:
        attempts = self._attempts.items()
        coming = {name for name, attempt in attempts if attempt.state is not AdapterState.FAILED}
        self._generator.pending_adapters = frozenset(coming - self._serving.keys() - self._base_names)
        self._generator.prefix_index.wake_subscribers()  # Gateways hear of it at once.
        if any(attempt.state is AdapterState.LOADING for _, attempt in attempts):
            self._settled.clear()
        else:
            self._settled.set()
