"""A model in an S3 bucket: the objects under a prefix, or one GGUF file."""

import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from specfleet_store.outages import is_outage
from specfleet_store.weights.errors import Changed, Corrupt, FetchError, Outage
from specfleet_store.weights.files import GGUF, SUBFOLDER, safe_path
from specfleet_store.weights.http import host_of
from specfleet_store.weights.s3_checksums import Checksum, find_checksums
from specfleet_store.weights.s3_client import Refusal, S3Client, S3Object
from specfleet_store.weights.source import Blob
from specfleet_store.weights.url import S3Url

log = logging.getLogger(__name__)

_CREDENTIAL_FAULTS = {
    "InvalidAccessKeyId": "AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "AWS_SECRET_ACCESS_KEY",
    "ExpiredToken": "AWS_SESSION_TOKEN",
    "InvalidToken": "AWS_SESSION_TOKEN",
    "InvalidTokenId": "AWS_SESSION_TOKEN",
    "AuthorizationHeaderMalformed": "AWS_DEFAULT_REGION",
}
"""The variable to check, by the server's code."""
_PASSING_CODES = ("RequestTimeout", "RequestTimeTooSkewed")
_LISTING = "the list of objects"


class S3Source:
    """Implements `Source`."""

    reference = "latest"
    is_atomic = False

    def __init__(self, url: S3Url) -> None:
        self._url = url
        self._client = S3Client(url.bucket)
        self._host = host_of(self._client.endpoint)
        self._is_file = url.path.lower().endswith(GGUF)
        folder = url.path.rpartition("/")[0] if self._is_file else url.path
        self._prefix = f"{folder}/" if folder else ""
        store = "aws" if self._host.endswith(".amazonaws.com") else self._host  # AWS has many names for one bucket.
        self.repository = f"s3://{store}/{url.bucket}/{url.path}"

    def blobs(self) -> list[Blob]:
        with self._errors(_LISTING):
            objects = self._list_file() if self._is_file else self._list_folder()
        if not objects:
            raise FetchError(f"the bucket {self._url.bucket} at {self._host} has no object there; check the path")
        blobs = [Blob(item.key.removeprefix(self._prefix), item.etag, item.size_bytes) for item in objects]
        return sorted(blob for blob in blobs if blob.name and blob.name == safe_path(blob.name))

    def read(self, blob: Blob, start: int, end: int) -> Generator[bytes, None, None]:
        with self._errors(blob.name):
            yield from self._client.get(self._object(blob), start, end)

    def verify(self, blob: Blob, file: Path) -> None:
        item = self._object(blob)
        with self._errors(blob.name):
            headers = self._client.head(item)
            if item.etag and headers.get("etag", item.etag).strip('"') != item.etag.strip('"'):
                raise Changed(f"{blob} has changed")  # Some servers ignore If-Match.
            failed = []
            for checksum in find_checksums(headers):
                matches = self._compare(item, checksum, file)
                if matches:
                    return
                if matches is not None:
                    failed.append(checksum)
        if failed:
            raise Corrupt(f"{blob} does not match its {failed[0].label}")
        log.warning("Only the size of %s is checked: the store gives no checksum of it that can be computed.", item.key)

    def _compare(self, item: S3Object, checksum: Checksum, file: Path) -> bool | None:
        """Returns None if the server does not tell the sizes of the upload's parts."""
        if checksum.parts <= 1:
            return checksum.matches(file, [item.size_bytes])
        first_bytes = self._part_bytes(item, 1)
        if not 0 < first_bytes < item.size_bytes:
            return None
        even = [min(first_bytes, item.size_bytes - start) for start in range(0, item.size_bytes, first_bytes)]
        if len(even) == checksum.parts and checksum.matches(file, even):  # This spares a request for each part.
            return True
        sizes = [self._part_bytes(item, number) for number in range(1, checksum.parts + 1)]
        return checksum.matches(file, sizes) if sum(sizes) == item.size_bytes else None

    def _part_bytes(self, item: S3Object, number: int) -> int:
        """Returns 0 if the server does not take the question."""
        try:
            return int(self._client.head(item, number).get("content-length", 0))
        except Refusal as refusal:
            if refusal.status in (400, 416, 501):
                return 0
            raise

    def _list_file(self) -> list[S3Object]:
        objects, _ = self._client.list_objects(self._url.path)
        return [item for item in objects if item.key == self._url.path]

    def _list_folder(self) -> list[S3Object]:
        objects, folders = self._client.list_objects(self._prefix)
        names = [folder.removeprefix(self._prefix).rstrip("/") for folder in folders]
        if names and not objects:
            raise FetchError(f"it holds only folders, such as {names[0]!r:.80}; name the one with config.json")
        for name in filter(SUBFOLDER.fullmatch, names):
            inner, _ = self._client.list_objects(f"{self._prefix}{name}/")
            # Numbered folders may also be other models. These are fetched with a model that names its modules.
            if not name[0].isdigit() or any(item.key == f"{self._prefix}modules.json" for item in objects):
                objects += inner
        return objects

    def _object(self, blob: Blob) -> S3Object:
        return S3Object(self._prefix + blob.name, blob.version, blob.size_bytes)

    @contextmanager
    def _errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self._explain(refusal, what) from None

    def _explain(self, refusal: Refusal, what: str) -> FetchError:
        code = refusal.code if refusal.code.isalpha() else ""
        answer = f"{refusal.status} {code:.40}".strip()
        if is_outage(refusal.status) or code in _PASSING_CODES:
            return Outage(f"{self._host} answers {answer}")
        if code == "NoSuchBucket":
            return FetchError(f"{self._host} has no bucket {self._url.bucket}")
        if code in _CREDENTIAL_FAULTS:
            return FetchError(f"{self._host} refuses the credentials ({answer}); check {_CREDENTIAL_FAULTS[code]}")
        if refusal.status in (HTTPStatus.NOT_FOUND, HTTPStatus.PRECONDITION_FAILED) and what != _LISTING:
            return Changed(f"{what} has changed or gone ({answer})")
        if refusal.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN) and code != "InvalidObjectState":
            return FetchError(
                f"{self._host} denies access to {what} ({answer}); check the key, and that it has s3:ListBucket and"
                " s3:GetObject"
            )
        return FetchError(f"{self._host} answers {answer} for {what}")
