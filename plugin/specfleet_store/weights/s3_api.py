"""The three S3 requests that a download makes, and the settings that their clients share."""

import os
from collections.abc import Generator, Mapping
from typing import NamedTuple, Protocol

from specfleet_store.weights.errors import FetchError
from specfleet_store.weights.variables import UNSIGNED_ENV

NO_CREDENTIALS = (
    "there are no S3 credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, in a pod through a storageSecret"
    f" that exists. A public bucket needs {UNSIGNED_ENV}=true"
)


class S3Object(NamedTuple):
    key: str
    etag: str
    size_bytes: int


class Refusal(Exception):
    """The server has answered with an error."""

    def __init__(self, status: int, code: str) -> None:
        self.status = status
        self.code = code


class S3Api(Protocol):
    """The client of one bucket. Each method raises `Refusal` or `FetchError`."""

    @property
    def endpoint(self) -> str: ...

    def list_objects(self, prefix: str) -> tuple[list[S3Object], list[str]]:
        """Returns the objects whose key has no slash after the prefix, and the further prefixes up to such a slash."""

    def head(self, item: S3Object, part: int | None = None) -> Mapping[str, str]:
        """Returns the headers of an object, with its checksums, or of one part of it. Their names are in lower case."""

    def get(self, item: S3Object, start: int, end: int) -> Generator[bytes, None, None]:
        """Yields a range of the object, if it still has this ETag."""


class Keys(NamedTuple):
    key_id: str
    secret: str
    session_token: str


def setting(name: str) -> str:
    """A variable's value. A Secret that was made from a file keeps the file's BOM and last newline."""
    return os.environ.get(name, "").removeprefix("\ufeff").strip()


def is_unsigned() -> bool:
    return setting(UNSIGNED_ENV).lower() in ("true", "yes", "1")


def keys_in_environment() -> Keys | None:
    keys = Keys(*map(setting, ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")))
    if bool(keys.key_id) != bool(keys.secret):
        raise FetchError("AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY go together, and one of them is missing")
    return keys if keys.key_id else None


def endpoint_in_environment() -> str | None:
    endpoint = setting("AWS_ENDPOINT_URL_S3") or setting("AWS_ENDPOINT_URL")
    if endpoint and not endpoint.startswith(("https://", "http://")):
        raise FetchError("AWS_ENDPOINT_URL must begin with https:// or http://")
    return endpoint.rstrip("/") or None


def region_in_environment() -> str | None:
    return setting("AWS_DEFAULT_REGION") or setting("AWS_REGION") or None
