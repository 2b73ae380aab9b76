"""Brings the model at a URL into the cache: list it, lock its folder, and download and check what is missing."""

import errno
import importlib.util
import logging
import math
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from specfleet_store.weights import files
from specfleet_store.weights.cache import Repository, Version
from specfleet_store.weights.disk import MORE_ROOM, check_room, has_room
from specfleet_store.weights.errors import Abandoned, Changed, FetchError, Outage
from specfleet_store.weights.oci_source import OciSource
from specfleet_store.weights.source import Blob, Source
from specfleet_store.weights.transfer import Transfer, Tuning, missing_bytes, with_retries
from specfleet_store.weights.url import S3Url, parse_url, url_problem

log = logging.getLogger(__name__)

_CHANGES = 3
"""How often a model may change under its download, before that counts as an outage."""
_RESUMABLE_S = 900
"""How long a killed process's parts are safe from the downloads of other models. Kubernetes restarts it sooner."""
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)
_WHOLE = "whole"
_SMALL = "small"
"""The stages of a download: all files, or all but the safetensors."""


def _check_url(url: str, revision: str | None) -> None:
    """Refuses an unknown scheme, a malformed URL, and a revision."""
    problem = url_problem(url, revision)
    if problem:
        without_password = re.sub(r"://[^/]*@", "://...@", url)
        raise FetchError(f"cannot fetch model {without_password.partition('?')[0]:.200}: {problem}")


class Download:
    """One model's way into the cache."""

    def __init__(
        self,
        url: str,
        cache: Path,
        revision: str | None = None,
        *,
        say: Callable[[str], None] = log.info,
        tuning: Tuning | None = None,
    ) -> None:
        """`say` is told when files are about to be fetched."""
        self._say = say
        self._url = url
        self._cache = cache
        self._revision = revision
        self._tuning = tuning or Tuning()
        self._stop = threading.Event()
        self._clean_up: Callable[[], None] | None = None
        """Is set while this download has part files."""

    def run(self, *, weights: bool = True) -> Path:
        """Returns the model's folder. Raises `FetchError`, which is an `Outage` if the cause may pass.

        Without `weights`, the safetensors stay in the store, unless they share an archive with other files.
        """
        with self._opened():
            return self._fetch_or_recall(_WHOLE if weights else _SMALL)

    def weight_file_sizes(self) -> dict[str, int]:
        """Returns the size of each safetensors file that the store lists, by its name. Nothing is downloaded."""
        with self._opened():
            weights = [blob for blob in self._list() if blob.name.endswith(files.SAFETENSORS)]
        return {Path(blob.name).name: blob.size_bytes for blob in weights}

    def abandon(self) -> None:
        """Stops the download, and removes its part files. Any thread may call it."""
        self._stop.set()
        clean_up = self._clean_up
        if clean_up:
            clean_up()

    @contextmanager
    def _opened(self) -> Iterator[None]:
        """Opens the source, and names the model in any error. The operator reads "cannot download" as passing."""
        _check_url(self._url, self._revision)
        try:
            self._source = _open_source(self._url)
            self._repository = Repository.of(self._cache, self._source.repository)
            yield
        except Outage as outage:
            raise Outage(f"cannot download model {self._url} for now: {outage}") from None
        except FetchError as error:
            raise FetchError(f"cannot fetch model {self._url}: {error}") from None
        except OSError as error:
            raise self._disk_error(error) from error

    def _fetch_or_recall(self, stage: str) -> Path:
        """Settles for the version that was last fetched if the store is down, or the cache may not be written."""
        reference = self._source.reference
        cached = self._repository.recall(reference, _WHOLE) or self._repository.recall(reference, stage)
        self._repository.remove_others_parts(_RESUMABLE_S)
        try:
            blobs = self._list(retry=not cached)
        except Outage as outage:
            if not cached:
                raise
            log.warning("Using %s as it is in the cache, since %s.", self._url, outage)
            return cached.model_folder()
        try:
            return self._fetch_settled(blobs, stage)
        except OSError as error:
            if not cached or error.errno not in _UNWRITABLE:
                raise
            log.warning("Using an older version of %s, since the cache %s may not be written.", self._url, self._cache)
            return cached.model_folder()

    def _fetch_settled(self, blobs: list[Blob], stage: str) -> Path:
        """Fetches the listed version, or a later one if that changes meanwhile."""
        outdated = []
        for _ in range(_CHANGES):
            version = self._repository.version(blobs)
            try:
                folder = self._fetch(version, blobs, stage)
            except Changed as changed:
                log.warning("Starting on %s again: %s.", self._url, changed)
                outdated.append(version)
                blobs = self._list()
                continue
            for each in outdated:
                if each.folder != version.folder:
                    each.remove()
            return folder
        for each in outdated:
            each.remove()
        raise Outage("its files keep changing, as they do during an upload")

    def _fetch(self, version: Version, blobs: list[Blob], stage: str) -> Path:
        wanted = [blob for blob in blobs if stage == _WHOLE or not blob.name.endswith(files.SAFETENSORS)]
        missing = _missing(version, wanted)
        if missing:
            self._say(f"Fetching {math.ceil(sum(blob.size_bytes for blob in missing) / 1e6):,} MB of {self._url}.")
            with self._repository.locked(self._stop):
                self._add_missing(version, wanted, listed=blobs)
            if not self._source.is_atomic and self._list() != blobs:
                raise Changed("its list of files has changed")
        folder = version.model_folder()
        if stage == _WHOLE:
            files.check_weights(folder)
        self._repository.remember(self._source.reference, stage, version, wanted)
        return folder

    def _add_missing(self, version: Version, wanted: list[Blob], listed: list[Blob]) -> None:
        """The caller holds the lock. It leaves no part but those that a later stage can resume."""
        repository = self._repository
        transfer = Transfer(self._source, repository.parts, self._tuning)

        def clean_up() -> None:
            transfer.stop()
            repository.remove_parts()

        self._clean_up = clean_up
        try:
            with closing(transfer):
                if self._stop.is_set():
                    raise Abandoned("the download was stopped")
                repository.remove_parts(but={blob.id for blob in _missing(version, listed)})
                repository.parts.mkdir(exist_ok=True)
                self._link_unchanged(version, wanted)
                missing = _missing(version, wanted)
                self._make_room(missing)
                for blob, file in transfer.run(missing):
                    version.add(blob, file)
            repository.remove_parts(but={blob.id for blob in _missing(version, listed)})
        except BaseException:
            clean_up()
            raise
        finally:
            self._clean_up = None

    def _link_unchanged(self, version: Version, wanted: list[Blob]) -> None:
        for blob in _missing(version, wanted):
            file = self._repository.link_from_other_version(blob)
            if file:
                version.add(blob, file)

    def _make_room(self, blobs: list[Blob]) -> None:
        """An archive lies beside its files until it has been unpacked."""
        parts = self._repository.parts
        unpacked_bytes = max((blob.size_bytes for blob in blobs if blob.is_archive), default=0)
        needed_bytes = sum(missing_bytes(blob, parts) for blob in blobs) + unpacked_bytes
        if not has_room(parts, needed_bytes):
            self._repository.remove_others_parts(unused_s=0)
        check_room(parts, needed_bytes)

    def _list(self, *, retry: bool = True) -> list[Blob]:
        return files.choose(with_retries(self._source.blobs, self._tuning.retry_delays_s if retry else (), self._stop))

    def _disk_error(self, error: OSError) -> FetchError:
        failure = f"cannot fetch model {self._url}"
        if self._stop.is_set():  # `abandon` has removed the parts under a thread that was using them.
            return FetchError(f"{failure}: the download was stopped")
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return FetchError(f"{failure}: the model cache {self._cache} is full; {MORE_ROOM}")
        if error.errno in _UNWRITABLE:
            return FetchError(
                f"{failure}: user {os.getuid()} may not write to the model cache {self._cache} ({error.strerror});"
                " make the volume writable for that user or one of its groups"
            )
        if error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO):  # Another node, which no lock reaches, may cause it.
            return Outage(f"cannot download model {self._url} for now: {error}")
        return FetchError(f"{failure}: {error}")


def _open_source(url: str) -> Source:
    parsed = parse_url(url)
    assert parsed
    if not isinstance(parsed, S3Url):
        return OciSource(parsed)
    if not importlib.util.find_spec("boto3"):
        raise FetchError(
            "a bucket needs boto3, which is not installed here. vLLM's GPU image has it, and its CPU image does not;"
            " name an image that adds it with `pip install boto3`, or push the model to an oci:// registry"
        )
    from specfleet_store.weights.s3_source import S3Source

    return S3Source(parsed)


def _missing(version: Version, blobs: Sequence[Blob]) -> list[Blob]:
    present = version.blob_ids()
    return list(dict.fromkeys(blob for blob in blobs if blob.id not in present))
