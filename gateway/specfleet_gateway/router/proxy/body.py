"""Reads from a request's body what routing needs. The replica judges the body, so nothing here refuses one."""

import json
import random
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from specfleet_api.cache_scope import END_USER_FIELDS, SHARED_ROLES, CacheScope
from specfleet_gateway.router.split import percentile_of
from specfleet_gateway.util.prefix_hash import NO_HASHES, PrefixHashes, hash_prompt

MAX_BODY_BYTES = 32 << 20
"""The largest body. vLLM takes audio files of 25 MB."""
MAX_JSON_VALUES = 1 << 20
"""A body that may have more values than this is routed unread, since the parser holds the GIL while it makes them."""
_HASHED_BYTES = 1 << 20
"""How much of a prompt is hashed."""
_MAX_MESSAGES = 4096
"""How many of a conversation's messages are hashed."""
_SHARED_FIELDS = ("tools", "system", "instructions")
_PROMPT_FIELDS = ("messages", "input", "prompt", "token_ids", "query")
_MAX_OPENING_VALUES = 4096
"""How many of the values in a conversation's opening decide its side of a canary's split."""
_WRAPPING_FIELDS = frozenset({"role", "type", "id", "status", "cache_control"})
"""A client may add or drop these when it sends a message again."""
_EMPTY_OBJECT = re.compile(rb"[^{]*\{\s*\}")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n--')


@dataclass
class Body:
    """A body as it came, and what it says about where to send it."""

    data: bytes = b""
    model: str = ""
    hashes: PrefixHashes = NO_HASHES
    response_id: str = ""
    """The stored response that the request needs."""
    is_form: bool = False
    percentile: float | None = None
    """Its conversation's place in a canary's split. A form has no conversation, and gets a random one."""

    def naming(self, model: str) -> bytes:
        """Returns the data, with `model` in place of the model that it names."""
        field = _FORM_MODEL.search(self.data) if self.is_form else None
        if not field:
            return with_fields(self.data, {"model": model})
        view = memoryview(self.data)
        return b"".join([view[: field.start(1)], model.encode(), view[field.end(1) :]])


def with_fields(data: bytes, fields: Mapping[str, Any]) -> bytes:
    """Sets fields of a JSON object in UTF-8.

    The engines take the last of two equal keys. That spares a second parse, which would also rewrite numbers.
    """
    if not fields:
        return data
    separator = b"" if _EMPTY_OBJECT.match(data) else b","
    return b"".join([memoryview(data)[: data.rindex(b"}")], separator, json.dumps(fields).encode()[1:]])


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def has_too_many_values(data: bytes) -> bool:
    return sum(map(data.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES


def read_body(data: bytes, content_type: str, adapters: Container[str] = (), tenant: str = "") -> Body:
    """`adapters` are the names of the fleet's LoRA adapters, each of which has prefixes of its own."""
    if is_form(content_type):
        field = _FORM_MODEL.search(data)
        model = field[1].decode(errors="replace") if field else ""
        return Body(data, model, is_form=True, percentile=100 * random.random())
    if has_too_many_values(data):
        return Body(data)
    try:
        document = json.loads(data, parse_int=str, parse_float=str)  # A long number is slow to convert.
    except (ValueError, RecursionError):
        return Body(data)
    return read_document(data, document, adapters, tenant) if isinstance(document, dict) else Body(data)


def read_document(data: bytes, document: dict[str, Any], adapters: Container[str], tenant: str) -> Body:
    """Like `read_body`, for data that has been parsed already."""
    model = _text(document, "model")
    try:
        hashes = _hash(document, adapter=model if model in adapters else "", tenant=tenant)
        percentile = _percentile(document)
    except (ValueError, RecursionError):
        return Body(data)
    return Body(data, model, hashes, _text(document, "previous_response_id"), percentile=percentile)


def _text(document: dict[str, Any], name: str) -> str:
    value = document.get(name)
    return value if isinstance(value, str) else ""


def _prompt_field(document: dict[str, Any]) -> str:
    return next((name for name in _PROMPT_FIELDS if name in document), "")


def _split_prompt(prompt: Any) -> tuple[list[Any], list[Any]]:
    """Returns a conversation's leading system messages, and its other messages. Any other prompt is one of those."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)):
        return [], [prompt]
    messages = prompt[:_MAX_MESSAGES]
    leading = list(takewhile(lambda each: isinstance(each, dict) and each.get("role") in SHARED_ROLES, messages))
    return leading, messages[len(leading) :]


def _end_user(document: dict[str, Any]) -> str:
    metadata = document.get("metadata")
    users = [_text(document, name) for name in END_USER_FIELDS]
    users.append(_text(metadata, "user_id") if isinstance(metadata, dict) else "")
    return json.dumps(users) if any(users) else ""


def _percentile(document: dict[str, Any]) -> float | None:
    """Reads what `percentile_of` asks for. A body without a prompt has no place, and so stays with the old revision."""
    kind = _prompt_field(document)
    if not kind:
        return None
    end_user = _end_user(document)
    if end_user and kind in ("prompt", "token_ids"):
        return percentile_of([end_user])
    leading, rest = _split_prompt(document[kind])
    opening = [document.get("system"), document.get("instructions"), *leading, *rest[:1]]
    return percentile_of([end_user, *islice(_values_from_last(opening), _MAX_OPENING_VALUES)])


def _values_from_last(value: Any) -> Iterator[str]:
    """Yields the strings and numbers in a value, whether a message has them bare or in parts.

    The last come first, since that is where long prompts with one beginning differ.
    """
    if type(value) in (str, int, float):  # `read_body` leaves numbers as text, and an endpoint does not.
        yield str(value)
    elif isinstance(value, dict):
        yield from _values_from_last([value[name] for name in sorted(value.keys() - _WRAPPING_FIELDS)])
    elif isinstance(value, list):
        for each in reversed(value):
            yield from _values_from_last(each)


def _hash(document: dict[str, Any], adapter: str, tenant: str) -> PrefixHashes:
    """Hashes the tools, the system prompt and the rest, in the order in which chat templates write them."""
    kind = _prompt_field(document)
    leading, private = _split_prompt(document.get(kind))
    shared = [*(document[name] for name in _SHARED_FIELDS if document.get(name)), *leading]
    scope = CacheScope(_text(document, "cache_salt"), _end_user(document), adapter, tenant)
    data = (_to_bytes(shared) + _to_bytes(private))[:_HASHED_BYTES]
    # vLLM salts a prompt from its first token, so an end user shares none of it.
    return hash_prompt(data, 0 if scope.end_user else len(data), scope, kind)


def _to_bytes(parts: list[Any]) -> bytes:
    """A list that grows at its end, or in its last string, keeps the bytes that it had."""
    data = bytearray()
    for part in parts:
        data += json.dumps(part).encode()
        if len(data) >= _HASHED_BYTES:
            break
    return bytes(data[:_HASHED_BYTES])
