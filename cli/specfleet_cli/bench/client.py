"""An HTTP client for one OpenAI-compatible server: its completions, its models and its metrics."""

import ipaddress
import json
import urllib.request
from typing import Any, Self

import aiohttp
from yarl import URL

from specfleet_cli.bench.errors import BenchError

_LOOKUP_TIMEOUT = aiohttp.ClientTimeout(total=30)
"""For `/v1/models` and `/metrics`."""
_KEEPALIVE_S = 2
"""Shorter than uvicorn's 5 s, so that no request goes out on a connection that the server is closing."""


class Client:
    """A connection pool for one server, used as an async context manager. `url` may end in `/v1` or not."""

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.root = root_url(url)
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise BenchError("the API key must be printable ASCII")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # A cap on connections would queue requests here, and charge the wait to the server.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=self._headers | {"Accept-Encoding": "identity"},
            proxy=proxy_for(self.root),
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def post(self, path: str, body: dict[str, Any]) -> aiohttp.ClientResponse:
        """Starts a request and returns once its headers arrive. The caller sets the deadline."""
        url = f"{self.root}{path}"
        return await self._session.post(url, json=body, allow_redirects=False, timeout=aiohttp.ClientTimeout())

    async def first_model(self) -> str:
        """Returns the first model id that `/v1/models` lists."""
        url = f"{self.root}/v1/models"
        try:
            async with self._session.get(url, allow_redirects=False, timeout=_LOOKUP_TIMEOUT) as response:
                if response.status != 200:
                    hint = "--api-key" if response.status in (401, 403) else "--url, or give --model"
                    raise BenchError(f"{url} answered {await refusal(response)}; check {hint}")
                return str(json.loads(await response.read())["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BenchError(f"cannot reach {url} ({str(error) or 'no answer'}); is the server running?") from error
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{url} lists no model; check --url, or give --model") from error

    async def metrics(self) -> str:
        """The text of `/metrics`, which is empty if the server has none."""
        url = f"{self.root}/metrics"
        try:
            async with self._session.get(url, allow_redirects=False, timeout=_LOOKUP_TIMEOUT) as response:
                return (await response.read()).decode(errors="replace") if response.status == 200 else ""
        except (aiohttp.ClientError, TimeoutError):
            return ""


def root_url(text: str) -> str:
    """Normalises a URL as typed to the prefix that `/v1` and `/metrics` are appended to."""
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
            raise ValueError
    except ValueError as error:
        raise BenchError("the URL must look like http://127.0.0.1:8000 or https://HOST/v1, with no query") from error
    if url.user or url.password:
        raise BenchError("the URL holds a user or password, which reports would show; use --api-key")
    root = str(url).rstrip("/")
    for suffix in ("/v1/chat/completions", "/v1/completions", "/v1"):
        if url.path.rstrip("/").endswith(suffix):
            return root.removesuffix(suffix)
    return root


def proxy_for(root: str) -> str | None:
    """Returns the proxy that the environment sets for this URL. A server on this machine never gets one."""
    url = URL(root)
    host = (url.host or "").rstrip(".")
    if _is_local(host) or urllib.request.proxy_bypass(host):
        return None
    return urllib.request.getproxies().get(url.scheme)


def _is_local(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    unmapped = getattr(address, "ipv4_mapped", None) or address
    return unmapped.is_loopback or address.is_unspecified


async def refusal(response: aiohttp.ClientResponse) -> str:
    """Describes a failed response on one line, by its status and the server's reason."""
    text = (await response.read()).decode(errors="replace")
    try:
        text = error_message(json.loads(text))
    except ValueError:
        text = one_line(text)
    return f"HTTP {response.status}: {text or response.reason}"


def error_message(body: Any) -> str:
    """Extracts the message from an error body, in the shapes that OpenAI, vLLM and FastAPI use."""
    match body:
        case {"error": {"message": message}} | {"error": message} | {"message": message} | {"detail": message}:
            return one_line(str(message))
    return one_line(str(body))


def one_line(text: str) -> str:
    """Shortens a server's text to one line, without the control characters that a terminal would obey."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())
