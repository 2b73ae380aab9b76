"""The bearer tokens that `/alerts` takes."""

import asyncio
import base64
import hmac
import time

from specfleet_operator.kube.client import ApiError, KubeClient

EVERYWHERE = "*"
"""The scope of the token that is good for every namespace."""
_GLOBAL_KEY = "token"
"""The Secret's key for that token."""
_NAMESPACE_PREFIX = "namespace."
"""The key `namespace.NAME` holds a token for that namespace alone."""


class AlertTokens:
    """Checks a request's token against those in a Secret.

    The Secret is read again every `max_age_s` at most, so a new token needs no restart, and wrong ones cost the API
    server nothing.
    """

    def __init__(self, kube: KubeClient, namespace: str, name: str, *, max_age_s: float = 5) -> None:
        self._kube = kube
        self._secret = (namespace, name)
        self._max_age_s = max_age_s
        self._tokens: dict[str, bytes] = {}
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()

    async def scopes(self, authorization: str) -> set[str]:
        """The namespaces that this header may send alerts for. Raises ApiError if no token can be read."""
        async with self._reading:
            if time.monotonic() - self._read_at > self._max_age_s:
                self._tokens = {}  # if the read fails, no token is good until the next
                self._read_at = time.monotonic()
                self._tokens = await self._read()
        if not self._tokens:
            where = "/".join(self._secret)
            raise ApiError(None, f"no token could be read from the Secret {where}; it needs the key {_GLOBAL_KEY}")
        scheme, _, token = authorization.partition(" ")
        offered = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        return {scope for scope, known in self._tokens.items() if hmac.compare_digest(offered, known)}

    async def _read(self) -> dict[str, bytes]:
        """The tokens by scope."""
        secret = await self._kube.get("Secret", *self._secret) or {}
        tokens = {}
        for key, value in secret.get("data", {}).items():
            if key != _GLOBAL_KEY and not key.startswith(_NAMESPACE_PREFIX):
                continue
            # A token made from a file often has a byte-order mark or a line ending.
            token = base64.b64decode(value).decode("utf-8-sig", errors="surrogateescape").strip()
            if token:
                scope = EVERYWHERE if key == _GLOBAL_KEY else key.removeprefix(_NAMESPACE_PREFIX)
                tokens[scope] = token.encode(errors="surrogateescape")
        return tokens
