"""HTTP with `requests`, with its failures sorted into those that last and those that may pass."""

import ipaddress
import os
import socket
import ssl
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from specfleet_store.outages import causes_of
from specfleet_store.weights.errors import FetchError, NoRanges, Outage
from specfleet_store.weights.source import PIECE_BYTES, THREADS
from specfleet_store.weights.variables import CA_ENV

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 20
_REPLY_BYTES = 4 * 2**20
"""The most that is read of a manifest, a listing or an error."""


class NoTls(FetchError):
    """The server has answered in plain HTTP."""


class Http:
    """Sends requests. It follows no redirect, and adds no credentials."""

    def __init__(self) -> None:
        self._session = requests.Session()
        self._session.auth = lambda request: request  # Otherwise ~/.netrc would replace the Authorization header.
        self._session.headers["Accept-Encoding"] = "identity"
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=2 * THREADS))

    def send(self, method: str, url: str, headers: Mapping[str, str], **options: Any) -> requests.Response:
        """Returns the response with its body unread."""
        with network_errors(host_of(url)):
            hostname = urlsplit(url).hostname or ""
            return self._session.request(
                method,
                url,
                headers=headers,
                stream=True,
                allow_redirects=False,
                timeout=(CONNECT_TIMEOUT_S, READ_TIMEOUT_S),
                verify=ca_bundle(),
                proxies={"no_proxy": hostname} if is_loopback(hostname) else None,
                **options,
            )


def host_of(url: str) -> str:
    """HOST[:PORT]. The rest of a URL may hold a signature or a password."""
    return url.partition("://")[2].partition("/")[0].partition("?")[0].rpartition("@")[2]


def is_loopback(hostname: str) -> bool:
    """A pod's `hostAliases` can give localhost further addresses, so that name is looked up."""
    try:
        found = [each[4][0] for each in socket.getaddrinfo(hostname, None)] if hostname == "localhost" else [hostname]
        return all(ipaddress.ip_address(address).is_loopback for address in found)
    except (OSError, ValueError):
        return False


def range_header(start: int, end: int) -> str:
    return f"bytes={start}-{end - 1}"


def check_range(status: int, start: int, end: int, size_bytes: int) -> None:
    """Raises `NoRanges` if the reply to a request for a part of a blob holds the whole."""
    if status != HTTPStatus.PARTIAL_CONTENT and (start, end) != (0, size_bytes):
        raise NoRanges


def pieces(response: requests.Response) -> Generator[bytes, None, None]:
    with response, network_errors(host_of(response.url)):
        yield from response.raw.stream(PIECE_BYTES, decode_content=False)


def small_body(response: requests.Response) -> bytes:
    body = b""
    with response, network_errors(host_of(response.url)):
        for piece in response.iter_content(PIECE_BYTES):
            body += piece
            if len(body) > _REPLY_BYTES:
                raise FetchError(f"{host_of(response.url)} has sent over {_REPLY_BYTES} bytes in place of a listing")
    return body


def ca_bundle() -> str | bool:
    """The path of a file with the usual authorities and those of `CA_ENV`, or True if it has none."""
    pem = os.environ.get(CA_ENV, "").removeprefix("\ufeff").strip()
    return _bundle_with(pem).name if pem else True


@cache
def _bundle_with(pem: str) -> IO[bytes]:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, TypeError):
        raise FetchError(f"{CA_ENV}, which is ca.crt in storageSecret, holds no certificate in PEM") from None
    usual = os.environ.get("REQUESTS_CA_BUNDLE") or requests.utils.DEFAULT_CA_BUNDLE_PATH
    file = tempfile.NamedTemporaryFile(prefix="specfleet-ca-")  # noqa: SIM115  # It lives as long as the process.
    file.write(Path(usual).read_bytes() + f"\n{pem}\n".encode())
    file.flush()
    return file


@contextmanager
def network_errors(host: str, *more: type[Exception]) -> Iterator[None]:
    """Turns the errors of `requests` and urllib3, and these `more`, into a `FetchError`."""
    kinds: tuple[type[Exception], ...]
    kinds = (requests.RequestException, urllib3.exceptions.HTTPError, ValueError, *more)
    try:
        yield
    except kinds as error:
        raise _explain(error, host) from None


def _explain(error: BaseException, host: str) -> FetchError:
    """Quotes only the system's own errors, since the libraries' hold the whole URL."""
    causes = list(causes_of(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return FetchError(
                f"the certificate of {host} is not trusted ({cause.verify_message}); put its authority in"
                f" storageSecret's ca.crt, or in {CA_ENV}"
            )
        if isinstance(cause, ssl.SSLError) and cause.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return NoTls(f"{host} does not speak TLS")
    if isinstance(error, ValueError):
        return FetchError(f"a request to {host:.100} has a malformed address or credential")
    if any(isinstance(cause, TimeoutError) for cause in causes):
        return Outage(f"{host} does not answer")
    if any(isinstance(cause, urllib3.exceptions.NewConnectionError) for cause in causes):
        reasons = [f" ({cause.strerror})" for cause in causes if isinstance(cause, OSError) and cause.strerror]
        return Outage(f"cannot connect to {host}{''.join(reasons[-1:])}")
    return Outage(f"the connection to {host} was cut")
