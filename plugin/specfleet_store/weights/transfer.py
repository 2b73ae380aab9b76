"""Downloads blobs into part files, in ranges and on several connections.

Beside `ID.part` lies `ID.ranges`, with a byte for each range that is set once the range is on disk. So the next process
goes on where a killed one was.
"""

import logging
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from specfleet_store.weights.errors import Abandoned, Corrupt, NoRanges, Outage
from specfleet_store.weights.source import THREADS, Blob, Source

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Tuning(NamedTuple):
    range_bytes: int = 32 * 2**20
    retry_delays_s: tuple[float, ...] = (1, 3, 9)
    """The longest wait before each further try. A try that has brought any bytes does not count."""


def with_retries(call: Callable[[], Result], delays_s: Sequence[float], stop: threading.Event) -> Result:
    """Calls again after an `Outage`."""
    for delay_s in delays_s:
        try:
            return call()
        except Outage as outage:
            log.warning("Trying again: %s", outage)
        # Replicas that failed together do not return together.
        if stop.wait(delay_s * random.uniform(0.5, 1)):
            raise Abandoned("the download was stopped")
    return call()


def missing_bytes(blob: Blob, folder: Path) -> int:
    """The disk that a blob has yet to take."""
    part = folder / f"{blob.id}.part"
    return max(0, blob.size_bytes - (part.stat().st_blocks * 512 if part.exists() else 0))


class Transfer:
    """One try at some blobs. The caller must have the folder to itself."""

    def __init__(self, source: Source, folder: Path, tuning: Tuning) -> None:
        self._source = source
        self._folder = folder
        self._tuning = tuning
        self._stop = threading.Event()
        self._failures: list[BaseException] = []
        self._range_pool = ThreadPoolExecutor(THREADS, "download")
        self._blob_pool = ThreadPoolExecutor(THREADS, "verify")

    def run(self, blobs: Sequence[Blob]) -> Iterator[tuple[Blob, Path]]:
        """Yields the blobs in order, each with its checked file. The first failure of any ends them all."""
        futures = [self._blob_pool.submit(self._or_stop, partial(self._download, blob)) for blob in blobs]
        for blob, future in zip(blobs, futures, strict=True):
            if future.exception():
                raise self._failures[0]
            yield blob, future.result()

    def stop(self) -> None:
        """Any thread may call it. It does not wait for a connection that hangs."""
        self._stop.set()

    def close(self) -> None:
        self.stop()
        self._blob_pool.shutdown(wait=False)
        self._range_pool.shutdown(wait=False)

    def _or_stop(self, work: Callable[[], Result]) -> Result:
        try:
            self._check_stop()
            return work()
        except NoRanges:
            raise
        except BaseException as error:
            self._failures.append(error)
            self.stop()
            raise

    def _check_stop(self) -> None:
        if self._stop.is_set():
            raise Abandoned("the download was stopped")

    def _download(self, blob: Blob) -> Path:
        part = self._folder / f"{blob.id}.part"
        try:
            self._fill_and_verify(blob, part)
        except Corrupt as error:  # The fault may lie in the network, or in what an earlier process has left.
            self._check_stop()  # The part may be a later download's by now.
            log.warning("Trying again: %s", error)
            part.unlink()
            try:
                self._fill_and_verify(blob, part)
            except Corrupt as again:
                raise Corrupt(f"{again}, in two downloads; upload it again") from None
        return part

    def _fill_and_verify(self, blob: Blob, part: Path) -> None:
        step = self._tuning.range_bytes
        starts = range(0, blob.size_bytes, step)
        journal = part.with_suffix(".ranges")
        done = journal.read_bytes() if part.exists() and journal.exists() else b""
        if len(done) != len(starts) or not any(done):
            done = bytes(len(starts))
            journal.write_bytes(done)
            part.write_bytes(b"")

        def fill(index: int) -> None:
            self._fill_range(blob, part, starts[index], min(starts[index] + step, blob.size_bytes))
            self._check_stop()  # The journal may be a later download's by now.
            with journal.open("r+b", buffering=0) as file:
                os.pwrite(file.fileno(), b"\1", index)

        missing = [index for index, flag in enumerate(done) if not flag]
        futures = [self._range_pool.submit(self._or_stop, partial(fill, index)) for index in missing]
        errors = [error for future in futures if (error := future.exception())]
        if errors and all(isinstance(error, NoRanges) for error in errors):
            self._retrying(partial(self._fill_whole, blob, part))
        elif errors:
            raise errors[0]
        self._retrying(partial(self._source.verify, blob, part))

    def _fill_range(self, blob: Blob, part: Path, start: int, end: int) -> None:
        while start < end:
            start = self._retrying(partial(self._copy, blob, part, start, end))

    def _fill_whole(self, blob: Blob, part: Path) -> None:
        if self._copy(blob, part, 0, blob.size_bytes) < blob.size_bytes:
            raise Outage(f"the download of {blob} was cut, and the store cannot resume it")

    def _copy(self, blob: Blob, part: Path, start: int, end: int) -> int:
        """Makes one request, and returns the offset that it has reached. Raises `Outage` if it brings nothing."""
        with part.open("r+b") as file, closing(self._source.read(blob, start, end)) as pieces:
            file.seek(start)
            try:
                for piece in pieces:
                    self._check_stop()
                    if file.tell() + len(piece) > end:
                        raise Corrupt(f"{blob} is longer than its listed size")
                    file.write(piece)
                if file.tell() == start:
                    raise Outage("the store sends no more")
            except Outage as outage:
                if file.tell() == start:
                    raise Outage(f"{outage}, at byte {start:,} of {blob}") from None
            file.flush()
            os.fsync(file.fileno())
            return file.tell()

    def _retrying(self, call: Callable[[], Result]) -> Result:
        return with_retries(call, self._tuning.retry_delays_s, self._stop)
