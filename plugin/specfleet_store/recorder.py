"""Takes samples from a server without ever making it wait, and writes them on a thread of its own."""

import logging
import random
import threading
import time
from collections.abc import Callable

from specfleet_store.samples import DISCARD, Origin, Sample, SampleFile, prune_samples, write_samples
from specfleet_store.store import Store, open_store

log = logging.getLogger(__name__)

_BUFFER_NUMBERS = 1_000_000
"""The most token ids and log probabilities that wait to be written, which take some 40 MB. Further samples are lost."""
_NUMBER_BYTES = 7
"""About what one of them takes in a file."""
_FIRST_FLUSH_S = 2
_LONGEST_FLUSH_S = 60
_FLUSH_GROWTH = 1.02
"""A new server's samples show at once, and one that runs for weeks still makes few files."""
_STUCK_S = 60
_MAX_ERROR_CHARS = 300

_PRUNE_EVERY_S = 60
_PRUNE_CPU_SHARE = 0.002
"""A store of very many files is pruned less often, since listing them takes the GIL from the server."""
_KEPT_SHARE = 7 / 8
_UNPRUNED_SHARE = 1 / 32
"""A recorder cannot see what others write. So each prunes to `_KEPT_SHARE` of the size limit whenever it has itself
written this share, and n recorders keep a store within 7/8 + n/32 of the limit, besides the files being written."""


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
        self._location = location
        self._origin = origin
        self._ratio = ratio
        self._retention_s = retention_s
        self._max_bytes = max_bytes
        self._file_numbers = min(_BUFFER_NUMBERS / 4, _UNPRUNED_SHARE * max_bytes / _NUMBER_BYTES)
        """So many are written without delay. A file is pruned whole, so it must be small beside the size limit."""
        self._clock = clock

        self._lock = threading.Lock()
        """Guards the samples that wait, and the record of losses. It is never held while the store is in use."""
        self._waiting: list[Sample] = []
        self._waiting_numbers = 0
        self._waiting_since = 0.0
        self._error = ""
        self._lost_since_write = False

        self._flush_lock = threading.Lock()
        self._flush_began: float | None = None
        self._store: Store | None = None
        self._discard_mark: bytes | None = None
        self._unpruned_bytes = 0
        self._prune_at = float("-inf")

        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="capture", daemon=True)

    @property
    def error(self) -> str:
        """Why the store does not work, or "". The first cause stays until it does, so it can be a metric's label."""
        began = self._flush_began
        if not self._error and began is not None and self._clock() - began > _STUCK_S:
            return f"the store has not answered for over {_STUCK_S} s"
        return self._error

    def start(self) -> None:
        self._thread.start()

    def close(self, timeout_s: float = 5) -> None:
        """Writes what still waits, unless the store takes longer than this."""
        self._closing = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(timeout_s)

    def draw(self) -> bool:
        """Whether to sample the next reply."""
        return random.random() < self._ratio

    def add(self, sample: Sample) -> None:
        numbers = len(sample.prompt) + len(sample.reply) + 2 * sum(map(len, sample.top_ids or ()))
        with self._lock:
            if self._waiting_numbers + numbers <= _BUFFER_NUMBERS:
                if not self._waiting:
                    self._waiting_since = self._clock()
                self._waiting.append(sample)
                self._waiting_numbers += numbers
                if self._waiting_numbers > self._file_numbers:
                    self._wake.set()
                return
        self._fail("samples come faster than the store takes them", lost_tokens=len(sample.reply))

    def flush(self) -> None:
        """Writes the samples that wait as one file, and prunes the store if that is due."""
        with self._flush_lock:
            with self._lock:
                samples = self._waiting
                since = self._waiting_since
                self._waiting = []
                self._waiting_numbers = 0
            unwritten_tokens = sum(len(sample.reply) for sample in samples)
            self._flush_began = self._clock()
            try:
                store = self._store = self._store or open_store(self._location)
                self._prune_if_due(store)  # first, since that may be what makes room
                file = write_samples(store, self._origin, samples, since) if samples else None
                if file:
                    self._unpruned_bytes += file.size_bytes
                    self.captured_tokens += file.reply_tokens
                    unwritten_tokens = 0
                self._follow_discard(store, file)
                self._prune_if_due(store)
            except Exception as error:
                # The message of any other error might quote a sample.
                cause = str(error) if isinstance(error, OSError | ImportError) else type(error).__name__
                self._fail(cause, unwritten_tokens)
            else:
                self._recover(has_written=bool(samples))
            finally:
                self._flush_began = None

    def _follow_discard(self, store: Store, file: SampleFile | None) -> None:
        """Samples that were waiting during a discard go too. The mark is read after the write, so that none escapes."""
        try:
            mark = store.read(DISCARD)
        except FileNotFoundError:
            mark = b""
        if file and self._discard_mark not in (None, mark):
            store.delete([file.key])
        self._discard_mark = mark

    def _fail(self, cause: str, lost_tokens: int) -> None:
        with self._lock:
            self.lost_tokens += lost_tokens
            self._lost_since_write |= lost_tokens > 0
            if self._error:
                return
            self._error = " ".join(cause.split())[:_MAX_ERROR_CHARS]
        log.warning("Samples are lost until the store at %s works: %s", self._location, cause)

    def _recover(self, has_written: bool) -> None:
        """A store that can be listed may still be full, so after a loss only a write shows that it works."""
        with self._lock:
            if has_written or not self._lost_since_write:
                self._lost_since_write = False
                self._error = ""

    def _prune_if_due(self, store: Store) -> None:
        now = self._clock()
        if now < self._prune_at and self._unpruned_bytes <= _UNPRUNED_SHARE * self._max_bytes:
            return
        began_cpu_s = time.thread_time()
        prune_samples(store, retention_s=self._retention_s, max_bytes=int(_KEPT_SHARE * self._max_bytes), now=now)
        self._unpruned_bytes = 0
        self._prune_at = now + max(_PRUNE_EVERY_S, (time.thread_time() - began_cpu_s) / _PRUNE_CPU_SHARE)

    def _run(self) -> None:
        delay_s: float = _FIRST_FLUSH_S
        while not self._closing:
            self.flush()
            self._wake.wait(delay_s)
            self._wake.clear()
            if self._waiting:
                delay_s = min(_LONGEST_FLUSH_S, delay_s * _FLUSH_GROWTH)
        self.flush()
