"""Takes samples from a server without ever making it wait, and writes them on a thread of its own."""

import logging
import random
import threading
import time
from collections.abc import Callable

from specfleet_store.samples import Origin, Sample, prune_samples, write_samples
from specfleet_store.store import Store, open_store

log = logging.getLogger(__name__)

_BUFFER_TOKENS = 200_000
"""The most tokens that wait to be written. Further samples are lost."""
_FIRST_FLUSH_S = 2
_LONGEST_FLUSH_S = 60
_FLUSH_GROWTH = 1.02
"""A new server's samples show at once, and one that runs for weeks still makes few files."""
_PRUNE_EVERY_S = 60


class Recorder:
    """Samples replies into a store, and keeps the store within its limits. Any thread may call it."""

    def __init__(
        self,
        location: str,
        origin: Origin,
        *,
        ratio: float,
        retention_s: float,
        max_bytes: int,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.captured_tokens = 0
        """The reply tokens that have been written."""
        self.lost_tokens = 0
        self.error = ""
        """Why the last write failed, if it did."""
        self._location = location
        self._origin = origin
        self._ratio = ratio
        self._retention_s = retention_s
        self._max_bytes = max_bytes
        self._clock = clock
        self._store: Store | None = None
        self._stored_bytes = 0
        """The size of all samples at the last pruning, plus what this recorder has written since."""
        self._pruned_at = float("-inf")
        self._lock = threading.Lock()
        self._waiting: list[Sample] = []
        self._waiting_tokens = 0
        self._waiting_since = 0.0
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self, timeout_s: float = 5) -> None:
        """Writes what still waits, unless the store takes longer than this."""
        self._closing = True
        self._wake.set()
        self._thread.join(timeout_s)

    def draw(self) -> bool:
        """Whether to sample the next reply."""
        return random.random() < self._ratio

    def add(self, sample: Sample) -> None:
        tokens = len(sample.prompt) + len(sample.reply)
        with self._lock:
            if self._waiting_tokens + tokens > _BUFFER_TOKENS:
                self.lost_tokens += len(sample.reply)
                return
            if not self._waiting:
                self._waiting_since = self._clock()
            self._waiting.append(sample)
            self._waiting_tokens += tokens
            if self._waiting_tokens > _BUFFER_TOKENS // 4:
                self._wake.set()

    def flush(self) -> None:
        """Writes the samples that wait as one file, and prunes the store if that is due."""
        with self._lock:
            samples = self._waiting
            since = self._waiting_since
            self._waiting = []
            self._waiting_tokens = 0
        unwritten_tokens = sum(len(sample.reply) for sample in samples)
        try:
            store = self._store = self._store or open_store(self._location)
            self._prune_if_due(store)  # first, since that may be what makes room
            if samples:
                self._stored_bytes += write_samples(store, self._origin, samples, since)
                self.captured_tokens += unwritten_tokens
                unwritten_tokens = 0
                self.error = ""
                self._prune_if_due(store)
        except (OSError, ImportError) as error:
            with self._lock:
                self.lost_tokens += unwritten_tokens
            if not self.error:
                log.warning("Samples are lost until the store at %s works: %s", self._location, error)
            self.error = str(error)

    def _prune_if_due(self, store: Store) -> None:
        now = self._clock()
        if self._stored_bytes > self._max_bytes or now - self._pruned_at >= _PRUNE_EVERY_S:
            kept = prune_samples(store, retention_s=self._retention_s, max_bytes=self._max_bytes, now=now)
            self._stored_bytes = sum(file.size_bytes for file in kept)
            self._pruned_at = now

    def _run(self) -> None:
        delay_s: float = _FIRST_FLUSH_S
        while not self._closing:
            self._wake.wait(delay_s)
            self._wake.clear()
            if self._waiting:
                delay_s = min(_LONGEST_FLUSH_S, delay_s * _FLUSH_GROWTH)
            self.flush()
        self.flush()
