"""Parses a request's body, once, and keeps what the endpoint needs of it for as long as the request may move."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from specfleet_api.generation import InvalidRequest
from specfleet_gateway.endpoint.keys import Client
from specfleet_gateway.endpoint.media import scope_media
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.openai.body import read_object
from specfleet_gateway.openai.errors import BodyTooLarge
from specfleet_gateway.router.proxy.body import MAX_JSON_VALUES, has_too_many_values, is_form, read_body
from specfleet_gateway.util.prefix_hash import TOKEN_BYTES

_FORM_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_TOKENIZER_PATHS = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
_FREE_ENDINGS = (*_TOKENIZER_PATHS, "/render", "/derender", "/cancel")
_MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_DEFAULT_REPLY_TOKENS = 256
_MAX_CHOICES = 1 << 16
_MEDIA = re.compile(rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{1024,}")
"""Base64, whose length says nothing of its tokens. The look-behind keeps the search linear."""
_BOOL = TypeAdapter(bool)


@dataclass
class Payload:
    """A body, and the fields on which its way depends. The engine judges all the rest."""

    data: bytes = b""
    model: str = ""
    is_form: bool = False
    stream: bool = False
    stream_options: tuple[bool, bool] | None = (False, False)
    """`include_usage` and `continuous_usage_stats`, or None if the engine will refuse them."""
    n: int = 1
    prompt_estimate_tokens: int = 0
    reply_estimate_tokens: int = 0
    cache_salt: str | None = ""
    """None if the engine will refuse it."""
    has_priority: bool = False
    previous_response_id: str = ""
    asks_to_store: bool = False
    background: bool = False


def is_metered(method: str, path: str) -> bool:
    """Whether a route runs the model. The others cost no tokens, and no rate refuses them."""
    return method == "POST" and not path.endswith(_FREE_ENDINGS)


def read_payload(data: bytes, path: str, content_type: str, client: Client) -> tuple[Payload, dict[str, Any]]:
    """Also returns the parsed body, which is too large to keep. Raises `InvalidRequest`."""
    if path in _FORM_PATHS and is_form(content_type):
        return Payload(data, read_body(data, content_type).model, is_form=True), {}
    if len(data) > MAX_REQUEST_BYTES and has_too_many_values(data):
        raise BodyTooLarge("body", f"a body of this size may have at most {MAX_JSON_VALUES} values")
    document = read_object(data)
    if not json.detect_encoding(data).startswith("utf-8"):  # Fields are added to it in UTF-8.
        data = json.dumps(document).encode()
    if client.name and scope_media(data, document, path, client.scoped):
        data = json.dumps(document).encode()
    model = document.get("model")
    if not isinstance(model, str | None):
        raise InvalidRequest("model", "model must be a string")
    salt = document.get("cache_salt")
    previous_id = document.get("previous_response_id")
    n = min(_count(document.get("n")) or 1, _MAX_CHOICES)
    max_tokens = next(filter(None, (_count(document.get(name)) for name in _MAX_TOKENS_FIELDS)), _DEFAULT_REPLY_TOKENS)
    media_bytes = sum(match.end() - match.start() for match in _MEDIA.finditer(data)) if b"base64" in data else 0
    payload = Payload(
        data,
        model or "",
        stream=bool(_flag(document.get("stream"))),
        stream_options=_stream_options(document.get("stream_options")),
        n=n,
        prompt_estimate_tokens=(len(data) - media_bytes) // TOKEN_BYTES,
        reply_estimate_tokens=n * min(max_tokens, 2**31),
        cache_salt=(salt or "") if isinstance(salt, str | None) else None,
        has_priority="priority" in document,
        previous_response_id=previous_id if isinstance(previous_id, str) else "",
        asks_to_store=bool(_flag(document.get("store"))),
        background=bool(_flag(document.get("background"))),
    )
    return payload, document


def _stream_options(options: Any) -> tuple[bool, bool] | None:
    if options is None:
        return False, False
    if not isinstance(options, dict):
        return None
    include_usage = _flag(options.get("include_usage"))
    continuous = _flag(options.get("continuous_usage_stats"))
    return None if include_usage is None or continuous is None else (include_usage, continuous)


def _flag(value: Any) -> bool | None:
    """Reads a flag as vLLM does, to which 1 and "yes" are true. Returns None for what it refuses."""
    if value is None or isinstance(value, bool):
        return bool(value)
    try:
        return _BOOL.validate_python(value)
    except ValidationError:
        return None


def _count(value: Any) -> int:
    """Reads a count as vLLM does, to which "2" and 2.0 are 2. Returns 0 for anything else."""
    try:
        return max(0, int(value or 0))
    except (TypeError, ValueError, OverflowError):
        return 0
