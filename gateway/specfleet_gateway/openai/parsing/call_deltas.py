"""What the parsers of tool calls share: OpenAI's deltas, and finding the end of a JSON object."""

import json
import uuid
from typing import Any

Delta = dict[str, Any]


class CallDeltas:
    """Collects a reply's calls as OpenAI's deltas. Unless `parallel`, calls after the first are dropped."""

    def __init__(self, parallel: bool) -> None:
        self.count = 0
        self._parallel = parallel
        self._pending: list[tuple[Delta, list[str]]] = []
        """Each delta, with the pieces of its arguments."""
        self._last_arguments: list[str] = []
        """The pieces of the last call that is not dropped."""

    @property
    def last_is_whole(self) -> bool:
        try:
            json.loads("".join(self._last_arguments))
        except (ValueError, RecursionError):
            return False
        return True

    def start(self, name: str) -> None:
        if self._parallel:
            self._last_arguments = []
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._pending.append(({"index": self.count, "id": call_id, "type": "function", "function": {"name": name}}, []))
        self.count += 1

    def add_arguments(self, text: str) -> None:
        if not self._pending:
            self._pending.append(({"index": self.count - 1, "function": {}}, []))
        self._pending[-1][1].append(text)
        if self._parallel or self.count == 1:
            self._last_arguments.append(text)

    def take(self) -> list[Delta]:
        """Returns what is new, with one delta for each call."""
        deltas = []
        for delta, pieces in self._pending:
            # JSON escapes can decode to lone surrogates, which UTF-8 cannot carry.
            delta["function"]["arguments"] = "".join(pieces).encode(errors="backslashreplace").decode()
            if self._parallel or delta["index"] == 0:
                deltas.append(delta)
        self._pending = []
        return deltas


class Braces:
    """Follows JSON text a character at a time, and counts the open braces."""

    def __init__(self, depth: int = 0) -> None:
        self.depth = depth
        self._in_string = False
        self._escaped = False

    def begins_tag(self, character: str) -> bool:
        """Whether a tag begins here, which means that the model has left out a closing brace."""
        return character == "<" and not self._in_string

    def push(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character == "{":
            self.depth += 1
        elif character == "}":
            self.depth -= 1
