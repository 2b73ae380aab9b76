"""Hashes a prompt's prefixes for routing. Engines and gateways get the same hashes, and need no tokenizer for it."""

import hashlib
from array import array
from typing import NamedTuple

from specfleet_api.generation import Chat, Prompt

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


def hash_prefixes(prompt: Prompt, salt: str) -> PrefixHashes:
    """Two prompts share a digest only if they share the prefix, the cache salt and the kind of prompt."""
    data = _to_bytes(prompt)
    key = hashlib.sha256(f"{type(prompt).__name__}\0{salt}".encode()).digest()
    hasher = hashlib.blake2b(digest_size=8, key=key)
    digests = {}
    start = 0
    end = _MIN_STEP_BYTES
    while end <= len(data):
        hasher.update(data[start:end])
        digests[end] = int.from_bytes(hasher.digest())
        start = end
        end += max(_MIN_STEP_BYTES, end // _STEP_DIVISOR)
    return PrefixHashes(digests, len(data))


def _to_bytes(prompt: Prompt) -> bytes:
    if isinstance(prompt, tuple):
        return array("I", prompt).tobytes()
    if isinstance(prompt, Chat):
        return "\0".join([*prompt.texts(), ""]).encode()
    return prompt.encode()
