"""Finds the tool calls that are JSON objects with a name and arguments.

Hermes and Mistral write them after a tag, anywhere, and Llama 3 starts its reply with one. A reply that is constrained
by a schema is such an object, or a list of them. If it may also be an answer that looks like one, the list is under a
key of its own.
"""

import json
from collections.abc import Collection
from typing import Any

from specfleet_api.generation import FinishReason
from specfleet_api.reply_formats.base import ObjectCalls
from specfleet_gateway.openai.parsing.call_deltas import Braces, CallDeltas

_CALL_FIELDS = {"type", "name", "arguments", "parameters"}

_Markers = dict[str, str]
"""Texts to look for, without white space. Each maps to the tool whose call it starts, or to "" if it starts none."""


class ObjectCallParser:
    """Splits one reply into content and tool calls, a character at a time.

    It is in one of three states:
    - Text: it holds back whatever may be the start of a marker, such as a call's header `{"name":"f","arguments":{`.
    - Call: after a header, it streams the arguments until their braces balance.
    - Block: after `<tool_call>{` with any other header, it buffers up to the closing tag and parses the call whole.
    """

    def __init__(
        self,
        form: ObjectCalls,
        names: Collection[str],
        calls: CallDeltas,
        *,
        allow_list: bool = False,
        strict: Collection[str] = (),
    ) -> None:
        """With `allow_list`, the reply may be a JSON list of calls.

        A call of a `strict` tool must start with its name, since only then has the engine constrained its arguments.
        """
        self._form = form
        self._opening = form.start + ("[" if form.listed else "")
        self._calls = calls
        self._block_tools = set(names) - set(strict)

        headers = {
            f'{{{type_field}"name":"{name}","{arguments_key}":{{': name
            for name in names
            for type_field in ("", '"type":"function",')
            for arguments_key in ("arguments", "parameters")
        }
        self._headers: _Markers = headers
        self._bare_headers: _Markers = {}
        """Those that start a block, in a reply that is a call only if it holds nothing else."""
        list_headers = {f"[{header}": name for header, name in headers.items()} if allow_list else {}
        separators = dict.fromkeys(filter(None, (form.end, "]", ",", ";")), "")
        self._markers_in_text: _Markers = {self._opening + header: name for header, name in headers.items()}
        self._markers_at_start: _Markers = self._markers_in_text | headers | list_headers
        self._markers_after_call: _Markers = self._markers_in_text | headers | separators

        self._markers = self._markers_at_start
        self._candidates = list(self._markers)
        """The markers that the held text may still turn into."""
        self._held = ""
        self._held_compact = ""
        """The held text without its white space."""
        self._block = ""
        """In a block, its text so far."""
        self._braces = Braces()
        """Those of the current call."""
        self._in_arguments = False
        self._content: list[str] = []

    def expect_calls_under(self, key: str, or_bare: bool) -> None:
        """Says, before the first `feed`, that calls come as `{"KEY": [CALL, ...]}` and any other reply is an answer.

        With `or_bare`, a reply that is exactly one call of a tool that is not strict is a call too.
        """
        if or_bare:
            self._bare_headers = {header: name for header, name in self._headers.items() if name in self._block_tools}
        self._markers_at_start = {f'{{"{key}":[{header}': name for header, name in self._headers.items()}
        self._markers_at_start |= self._bare_headers
        self._markers_in_text = {}
        self._markers_after_call["}"] = ""
        self._look_for(self._markers_at_start)

    def feed(self, text: str, finish_reason: FinishReason | None) -> str:
        """Takes the next piece, and returns the text that is now certain to be content."""
        for character in text:
            if self._braces.depth:
                self._feed_call(character)
            elif self._block:
                self._feed_block(character)
            else:
                self._feed_text(character)
        if finish_reason:
            if self._block:
                self._end_block()
            if self._held_compact or not self._calls.count:  # White space after calls is dropped.
                self._content.append(self._held)
        content = "".join(self._content)
        self._content = []
        return content

    def _feed_text(self, character: str) -> None:
        self._held += character
        if character.isspace():
            return
        self._held_compact += character
        if self._held_compact in self._bare_headers and self._markers is self._markers_at_start:
            self._block = self._held
            self._look_for(self._markers_in_text)
        elif self._held_compact in self._markers:
            name = self._markers[self._held_compact]
            if name:
                self._calls.start(name)
                self._calls.add_arguments("{")
                self._braces = Braces(depth=2)  # The call's own brace, and that of its arguments.
                self._in_arguments = True
            self._look_for(self._markers_after_call)
        elif self._markers is self._markers_in_text and self._held_compact[0] != self._opening[0]:
            self._release_held()  # A shortcut for ordinary text, in which every marker starts with a tag.
        else:
            self._candidates = [marker for marker in self._candidates if marker.startswith(self._held_compact)]
            if self._candidates:
                return
            if self._held_compact.startswith(self._opening + "{"):
                self._block = self._held
                self._look_for(self._markers_after_call)
            else:
                self._release_held()

    def _release_held(self) -> None:
        """Emits the held text up to its first visible character, and scans the rest again, since a call may follow."""
        held = self._held
        end = len(held) - len(held.lstrip()) + 1
        self._content.append(held[:end])
        self._look_for(self._markers_in_text)
        for character in held[end:]:
            self._feed_text(character)

    def _look_for(self, markers: _Markers) -> None:
        """Drops the held text, and starts to match these markers."""
        if markers is not self._markers or len(self._candidates) < len(markers):
            self._candidates = list(markers)
        self._markers = markers
        self._held = ""
        self._held_compact = ""

    def _feed_block(self, character: str) -> None:
        self._block += character
        if self._form.end and self._block.endswith(self._form.end):
            self._end_block()

    def _end_block(self) -> None:
        """Emits the block as calls if all are valid, and as content otherwise."""
        block = self._block
        self._block = ""
        try:
            parsed = json.loads(block.strip().removeprefix(self._form.start).removesuffix(self._form.end))
        except (ValueError, RecursionError):
            parsed = None
        calls = parsed if isinstance(parsed, list) else [parsed]
        if not all(map(self._is_call, calls)):
            self._content.append(block)
            self._look_for(self._markers_in_text)
            return
        for call in calls:
            arguments = call.get("arguments", call.get("parameters")) or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            self._calls.start(call["name"])
            self._calls.add_arguments(text)

    def _is_call(self, call: Any) -> bool:
        if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
            return False
        is_answer = self._bare_headers and not call.keys() <= _CALL_FIELDS
        return call["name"] in self._block_tools and not is_answer

    def _feed_call(self, character: str) -> None:
        if self._braces.begins_tag(character):
            self._braces = Braces()
            self._feed_text(character)
            return
        if self._in_arguments:
            self._calls.add_arguments(character)
        self._braces.push(character)
        if self._braces.depth <= 1:
            self._in_arguments = False
