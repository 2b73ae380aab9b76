"""Digests of a prompt's prefixes. Engines and gateways make the same ones, and neither needs a tokenizer for it."""

import hashlib
from array import array
from typing import NamedTuple

from specfleet_api.generation import Chat, Prompt

TOKEN_BYTES = 4
"""Exact for token ids, and about right for text."""
_LEAST_STEP_BYTES, _STEP_SHARE = 128, 16
"""Marks grow sparser along a prompt, so that the longest has under 200."""


class PrefixHashes(NamedTuple):
    digests: dict[int, int]
    """By the length of the prefix in bytes, shortest first."""
    size_bytes: int


def hash_prefixes(prompt: Prompt, salt: str) -> PrefixHashes:
    if isinstance(prompt, tuple):
        data = array("I", prompt).tobytes()
    else:
        text = "\0".join([*prompt.texts(), ""]) if isinstance(prompt, Chat) else prompt
        data = text.encode()
    key = hashlib.sha256(f"{type(prompt).__name__}\0{salt}".encode()).digest()
    state, digests, start = hashlib.blake2b(digest_size=8, key=key), {}, 0
    while (end := start + max(_LEAST_STEP_BYTES, start // _STEP_SHARE)) <= len(data):
        state.update(data[start:end])
        digests[end], start = int.from_bytes(state.digest()), end
    return PrefixHashes(digests, len(data))
