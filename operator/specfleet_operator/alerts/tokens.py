"""The bearer tokens that `/alerts` takes."""

import asyncio
import base64
import hmac
import time

from specfleet_operator.kube.client import ApiError, Kube

EVERYWHERE = "*"
_ALL_KEY, _NAMESPACE_KEY = "token", "namespace."
_MAX_AGE_S = 5
"""The Secret is read again this often at most, so a new token needs no restart and wrong ones cost no requests."""


class Tokens:
    """In the Secret, the key `token` is good for every namespace, and `namespace.NAME` for that one alone."""

    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube = kube
        self._secret = (namespace, name)
        self._tokens: dict[str, bytes] = {}
        self._read_at = float("-inf")
        self._reading = asyncio.Lock()

    async def scopes(self, authorization: str) -> set[str]:
        """The namespaces that this header may send alerts for. Raises ApiError if no token can be read."""
        async with self._reading:
            if time.monotonic() - self._read_at > _MAX_AGE_S:
                self._tokens, self._read_at = {}, time.monotonic()
                self._tokens = await self._read()
        if not self._tokens:
            where = "/".join(self._secret)
            raise ApiError(None, f"no token could be read from the Secret {where}; it needs the key {_ALL_KEY}")
        scheme, _, token = authorization.partition(" ")
        offered = token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        return {scope for scope, known in self._tokens.items() if hmac.compare_digest(offered, known)}

    async def _read(self) -> dict[str, bytes]:
        secret = await self._kube.get("Secret", *self._secret) or {}
        tokens = {
            # A token made from a file often has a line ending, or a byte-order mark.
            EVERYWHERE if key == _ALL_KEY else key.removeprefix(_NAMESPACE_KEY): (
                base64.b64decode(value).removeprefix(b"\xef\xbb\xbf").strip()
            )
            for key, value in secret.get("data", {}).items()
            if key == _ALL_KEY or key.startswith(_NAMESPACE_KEY)
        }
        return {scope: token for scope, token in tokens.items() if token}
