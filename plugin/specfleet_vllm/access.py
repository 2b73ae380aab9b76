"""Who may call which route. Whatever is not listed here needs the control token."""

import hashlib
import hmac
import re
from collections.abc import Iterable
from enum import Enum, auto

from specfleet_vllm.failures import StartupError

API_KEY_ENV = "SPECFLEET_API_KEY"
CONTROL_TOKEN_ENV = "SPECFLEET_CONTROL_TOKEN"

_OPEN = re.compile(r"(GET|HEAD) /(health|livez|metrics)")
_INFERENCE = re.compile(
    "|".join(
        [
            r"POST /v1/(completions|chat/completions)(/render|/derender)?",
            r"POST /v1/(chat/completions/batch|messages(/count_tokens|/render)?)",
            r"POST /v1/responses(/render|/[^/]+/cancel)?",
            r"POST /v1/(embeddings|score|rerank|decisions|systemone|audio/(transcriptions|translations))",
            r"POST /(v2/(embed|rerank)|cohere/v2/chat(/render)?|inference/v1/generate)",
            r"POST /(tokenize|detokenize|classify|pooling|score|rerank|generative_scoring|invocations|ping)",
            r"(GET|HEAD) /(v1/models|v1/responses/[^/]+|inference/v1/render_fingerprint)",
            r"(GET|HEAD) /(version|load|ping|health_generate|tokenizer_info)",
            r"(GET|HEAD) /(docs|redoc|openapi\.json|static/[\w.-]+)",
            r"WEBSOCKET /v1/realtime",
        ]
    )
)


class Need(Enum):
    """What a route asks of its caller."""

    NOTHING = auto()
    API_KEY = auto()
    """The API key, if the server has one."""
    CONTROL_TOKEN = auto()
    """The control token. A server without one keeps the route closed."""


def need(method: str, path: str) -> Need:
    """Returns what a route needs. The method of a WebSocket's handshake is `WEBSOCKET`."""
    route = f"{method} {path}"
    if _OPEN.fullmatch(route):
        return Need.NOTHING
    return Need.API_KEY if _INFERENCE.fullmatch(route) else Need.CONTROL_TOKEN


class Secrets:
    """The bearer tokens that open a set of routes. It keeps digests, so that neither timing nor a log leaks them."""

    def __init__(self, what: str, values: Iterable[str] = ()) -> None:
        self._digests = []
        for value in map(normalize, values):
            if not value:
                raise StartupError(f"{what} is empty; put a secret in it, or leave it out")
            if not (value.isascii() and value.isprintable()):
                raise StartupError(f"{what} must be printable ASCII, since it travels in a header")
            self._digests.append(_digest(value))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def admit(self, authorization: str) -> bool:
        """Whether the value of an `Authorization` header is `Bearer` with one of them."""
        scheme, _, given = authorization.partition(" ")
        digest = _digest(given.strip())
        return any(hmac.compare_digest(digest, each) for each in self._digests) and scheme.lower() == "bearer"


def normalize(secret: str) -> str:
    """Strips the BOM and the line end that a Secret made from a file may have, and that no header can carry."""
    return secret.removeprefix("\ufeff").strip()


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()
