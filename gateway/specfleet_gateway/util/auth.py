"""The API key that guards a front end."""

import hashlib
import hmac

from specfleet_api.settings import API_KEY_ENV, StartupError

HOW_TO_AUTHORIZE = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


class ApiKey:
    """Checks requests against the key. It keeps only a digest, so that neither timing nor a traceback leaks the key."""

    def __init__(self, key: str) -> None:
        key = normalize_key(key)
        if not key:
            raise StartupError(f"the API key is empty; put a secret in --api-key or {API_KEY_ENV}, or leave both out")
        if not (key.isascii() and key.isprintable()):
            raise StartupError(f"--api-key or {API_KEY_ENV} must be printable ASCII, since it travels in a header")
        self._digest = _digest(key)

    def admits(self, authorization: str) -> bool:
        """Whether the value of an `Authorization` header is `Bearer` with this key."""
        scheme, _, given = authorization.partition(" ")
        return hmac.compare_digest(_digest(given.strip()), self._digest) and scheme.lower() == "bearer"


def normalize_key(key: str) -> str:
    """Strips the BOM and the line end that a Secret made from a file may have, and that no header can carry."""
    return key.removeprefix("\ufeff").strip()


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="backslashreplace")).digest()
