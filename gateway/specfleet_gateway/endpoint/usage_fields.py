"""Reads token counts as each of the HTTP APIs writes them."""

import json
from typing import Any, NamedTuple

USAGE_KEY = b'"usage":'
"""No JSON string can hold these bytes."""
_PROMPT_FIELDS = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_REPLY_FIELDS = ("completion_tokens", "output_tokens")
_WRAPPERS = ("message", "response", "delta")
"""An event of Anthropic's, of the Responses API or of Cohere's has its usage in one of these."""
_DECODER = json.JSONDecoder()
_MAX_USAGE_BYTES = 64 << 10


class Counts(NamedTuple):
    prompt_tokens: int
    reply_tokens: int


class UsageField(NamedTuple):
    """The `usage` of a JSON text, with the span of its key and value."""

    counts: Counts
    start: int
    end: int


def in_document(data: bytes) -> Counts | None:
    """Reads a whole reply, or the data of one event."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict):
        return None
    for holder in (document, *map(document.get, _WRAPPERS)):
        counts = _read(holder.get("usage")) if isinstance(holder, dict) else None
        if counts:
            return counts
    meta = document.get("meta")
    return _read(meta.get("billed_units")) if isinstance(meta, dict) else None


def last_field(data: bytes) -> UsageField | None:
    """Finds the last `usage` without parsing the rest. What a model or a client has written comes before it."""
    start = data.rfind(USAGE_KEY)
    if start < 0:
        return None
    value_start = start + len(USAGE_KEY)
    text = data[value_start : value_start + _MAX_USAGE_BYTES].decode("latin-1")
    try:
        usage, length = _DECODER.raw_decode(text, int(text.startswith(" ")))
    except (ValueError, RecursionError):
        return None
    counts = _read(usage)
    return UsageField(counts, start, value_start + length) if counts else None


def _read(usage: Any) -> Counts | None:
    if not isinstance(usage, dict):
        return None
    if isinstance(usage.get("tokens"), dict):  # Cohere's
        usage = usage["tokens"]
    prompt = _numbers(usage, _PROMPT_FIELDS)
    reply = _numbers(usage, _REPLY_FIELDS)
    if not (prompt or reply):
        prompt = _numbers(usage, ("total_tokens",))
    return Counts(sum(prompt), sum(reply)) if prompt or reply else None


def _numbers(usage: dict[str, Any], names: tuple[str, ...]) -> list[int]:
    return [int(value) for value in map(usage.get, names) if isinstance(value, int | float) and 0 <= value < 2**53]
