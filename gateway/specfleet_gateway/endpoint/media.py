"""Keeps tenants apart in vLLM's caches of media, whose keys a client can choose and no `cache_salt` enters."""

import re
from collections.abc import Callable
from typing import Any

from specfleet_api.generation import InvalidRequest

GENERATE_PATH = "/inference/v1/generate"
_UUID_KEY = re.compile(rb'"(?:u|\\u0075){2}(?:i|\\u0069)(?:d|\\u0064)"')
_MEDIA = re.compile(r"(image|audio|video|prompt)_(url|pil|embeds)|input_(image|audio|video)")


def scope_media(data: bytes, document: dict[str, Any], path: str, scoped: Callable[[str], str]) -> bool:
    """Replaces each media part's `uuid` in `document`, whose UTF-8 is `data`. Returns whether there was any.

    Raises `InvalidRequest` for processed media, whose hashes vLLM takes on trust.
    """
    if path == GENERATE_PATH and document.get("features"):
        message = "a tenant cannot send features, since their hashes could name another's media; send content_parts"
        raise InvalidRequest("features", message)
    if not _UUID_KEY.search(data):
        return False
    found = False
    unread = [value for name, value in document.items() if name != "tools"]
    while unread:
        value = unread.pop()
        if isinstance(value, list):
            unread += value
        elif isinstance(value, dict):
            if value.get("uuid") is not None and _is_media(value):
                value["uuid"] = scoped(str(value["uuid"]))
                found = True
            is_tool_call = value.get("type") == "tool_use"  # Its input is text in the prompt.
            unread += [each for name, each in value.items() if not (is_tool_call and name == "input")]
    return found


def _is_media(part: dict[str, Any]) -> bool:
    return any(_MEDIA.fullmatch(name) for name in (*part, part.get("type")) if isinstance(name, str))
