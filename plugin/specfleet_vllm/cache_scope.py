"""Keeps end users and tenants apart in vLLM's prefix cache, which knows only `cache_salt`.

A request that names an end user gets a salt made from its own and from that name. vLLM salts a prompt from its first
token, so such users do not share a system prompt either.
"""

import hashlib
import json
import re
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

END_USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key")

_SALTED_PATHS = re.compile(
    r"/v1/(completions|chat/completions|messages|responses)(/render|/batch)?"
    r"|/v1/(embeddings|decisions|systemone)|/v2/embed|(/v1|/v2)?/(score|rerank)"
    r"|/(classify|pooling|generative_scoring|invocations|inference/v1/generate)"
)
_TENANT_MARK = "specfleet-tenant-"


def tenant_salt(tenant: str, salt: str | None) -> str | None:
    """Returns the salt under which vLLM caches a tenant's request.

    A request without a tenant keeps its salt, unless that could pass for a tenant's.
    """
    if not tenant and _TENANT_MARK not in (salt or ""):
        return salt
    return _TENANT_MARK + hashlib.sha256(json.dumps([tenant, salt or ""]).encode()).hexdigest()


def takes_salt(method: str | None, path: str) -> bool:
    return method == "POST" and bool(_SALTED_PATHS.fullmatch(path))


def scoped(body: bytes) -> bytes:
    """Returns the body with its end user in its salt. One that names none, or that vLLM will refuse, is unchanged."""
    try:
        document = json.loads(body)
        if not isinstance(document, dict):
            return body
        names = _end_user(document)
        salt = document.get("cache_salt")
        if all(name is None for name in names) or not isinstance(salt, str | None):
            return body
        document["cache_salt"] = hashlib.sha256(json.dumps([salt or "", *names]).encode()).hexdigest()
        return json.dumps(document).encode()
    except (ValueError, RecursionError):
        return body


async def call_scoped(app: ASGIApp, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
    """Passes a request whose body has been read to the app, with that body `scoped`."""
    body = scoped(body)
    unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()  # vLLM goes on listening, to learn that the client has left.

    headers = [header for header in scope["headers"] if header[0] not in (b"content-length", b"transfer-encoding")]
    await app({**scope, "headers": [*headers, (b"content-length", b"%d" % len(body))]}, receive_again, send)


def _end_user(document: dict[str, Any]) -> list[Any]:
    """Returns the values that together name the end user, with None for each that is missing."""
    metadata = document.get("metadata")
    anthropic_user = metadata.get("user_id") if isinstance(metadata, dict) else None
    return [None if name == "" else name for name in (*map(document.get, END_USER_FIELDS), anthropic_user)]
