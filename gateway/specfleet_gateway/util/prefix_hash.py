"""Hashes a prompt's prefixes for routing. Engines and gateways get the same hashes, and need no tokenizer for it."""

import hashlib
from array import array
from typing import NamedTuple

from specfleet_api.cache_scope import CacheScope, shared_part
from specfleet_api.generation import Chat, Prompt, Request

TOKEN_BYTES = 4
"""The bytes in a token: exact for token ids, and about right for text."""
_MIN_STEP_BYTES = 128
"""The least distance between two hashed prefixes."""
_STEP_DIVISOR = 16
"""step = max(_MIN_STEP_BYTES, position // _STEP_DIVISOR), so that even the longest prompt has under 200 hashes."""


class PrefixHashes(NamedTuple):
    """The hashes of one prompt."""

    digests: dict[int, int]
    """The 64-bit digest of each prefix, by its length in bytes, shortest first."""
    size_bytes: int
    """The length of the whole prompt."""
    shared_bytes: int = 0
    """The length of its beginning that other end users may share."""


NO_HASHES = PrefixHashes({}, 0)
"""For a request that gains nothing from a prefix cache."""


def hash_request(request: Request) -> PrefixHashes:
    """Two prompts share a digest only if they share the prefix, its cache scope and the kind of prompt."""
    prompt = request.prompt
    scope = CacheScope.of(request)
    data = _to_bytes(prompt)
    if not scope.end_user:
        shared_bytes = len(data)
    elif isinstance(prompt, Chat):
        shared_bytes = len(_to_bytes(shared_part(prompt)))
    else:
        shared_bytes = 0
    return hash_prompt(data, shared_bytes, scope, kind=type(prompt).__name__)


def hash_prompt(data: bytes, shared_bytes: int, scope: CacheScope, kind: str) -> PrefixHashes:
    """Hashes a prompt's bytes, of which the first `shared_bytes` are open to other end users."""
    shared = _hash_prefixes(data[:shared_bytes], scope.shared_key(kind))
    private = _hash_prefixes(data, scope.private_key(kind)) if shared_bytes < len(data) else {}
    return PrefixHashes(private | shared, len(data), shared_bytes)


def _hash_prefixes(data: bytes, key: str) -> dict[int, int]:
    hasher = hashlib.blake2b(digest_size=8, key=bytes.fromhex(key))
    digests = {}
    start = 0
    end = _MIN_STEP_BYTES
    while end <= len(data):
        hasher.update(data[start:end])
        digests[end] = int.from_bytes(hasher.digest())
        start = end
        end += max(_MIN_STEP_BYTES, end // _STEP_DIVISOR)
    return digests


def _to_bytes(prompt: Prompt) -> bytes:
    if isinstance(prompt, tuple):
        return array("I", prompt).tobytes()
    if isinstance(prompt, Chat):
        return "\0".join([*prompt.texts(), ""]).encode()
    return prompt.encode()
