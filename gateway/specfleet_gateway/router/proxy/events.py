"""Tells apart the server-sent events of vLLM's APIs, as far as a retry needs it."""

import json
from enum import Enum, auto
from typing import Any

EVENT_END = b"\n\n"
ABORTED = b'"finish_reason":"abort"'
"""What vLLM writes into the replies that it cuts when it shuts down. No JSON string can hold these bytes."""
_OPENER_TYPES = ("response.created", "response.in_progress", "message_start", "message-start", "ping")
_ERROR_TYPES = ("error", "response.failed")


class EventKind(Enum):
    COMMENT = auto()
    """Keeps a connection alive, and means nothing."""
    OPENER = auto()
    """Comes before any token, and has the reply's id, which another replica would choose anew."""
    ERROR = auto()
    OUTPUT = auto()


def classify(event: bytes) -> EventKind:
    data = [line.removeprefix(b"data:") for line in event.splitlines() if line.startswith(b"data:")]
    if not data:
        return EventKind.COMMENT
    try:
        document = json.loads(b"\n".join(data))
    except ValueError:
        return EventKind.OUTPUT
    if not isinstance(document, dict):
        return EventKind.OUTPUT
    if document.get("error") or document.get("type") in _ERROR_TYPES or ABORTED in event:
        return EventKind.ERROR
    choices = document.get("choices")
    only_roles = choices and isinstance(choices, list) and all(map(_only_names_role, choices))
    return EventKind.OPENER if only_roles or document.get("type") in _OPENER_TYPES else EventKind.OUTPUT


def _only_names_role(choice: Any) -> bool:
    delta = choice.get("delta") if isinstance(choice, dict) else None
    if not isinstance(delta, dict) or choice.get("finish_reason"):
        return False
    return [name for name, value in delta.items() if value] == ["role"]


def mentions_error(events: bytes) -> bool:
    """Whether one of the events is an error, without the cost of parsing them."""
    return b'data: {"error"' in events or b"event: error\n" in events or ABORTED in events


def error_event(path: str, message: str) -> bytes:
    """Returns an event on which the clients of the API at `path` raise."""
    error = {"message": message, "type": "server_error", "param": None, "code": "unavailable"}
    if path == "/v1/messages":
        document = {"type": "error", "error": {"type": "api_error", "message": message}}
    elif path.startswith("/v1/responses"):
        document = {"type": "error", "code": "unavailable", "message": message, "error": error}
    else:
        return b"data: " + json.dumps({"error": error}).encode() + EVENT_END
    return b"event: error\ndata: " + json.dumps(document).encode() + EVENT_END
