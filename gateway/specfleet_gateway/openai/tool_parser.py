"""Finds tool calls in a reply's text as it arrives, however the text is cut.

Hermes and Qwen write `<tool_call>{"name": "f", "arguments": {...}}</tool_call>` anywhere. Llama 3 starts its reply with
`{"name": "f", "parameters": {...}}`. A reply that is held to a schema is such an object, or a list of them.
"""

import json
import uuid
from collections.abc import Collection
from typing import Any

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_THINK, _THOUGHT = "<think>", "</think>"


class CallReader:
    def __init__(
        self, names: Collection[str], several: bool, listed: bool = False, strict: Collection[str] = ()
    ) -> None:
        """Unless `several`, calls after the first are dropped. `listed` says that they may come as a list.

        A call of a `strict` tool must start with its name, since only then has the engine held it to its schema.
        """
        heads = {
            f'{{{kind}"name":"{name}"{rest}': name
            for name in names
            for kind in ("", '"type":"function",')
            for rest in (',"arguments":{', ',"parameters":{')
        }
        self._in_text = {_OPEN + head: name for head, name in heads.items()}
        self._at_start = self._in_text | heads | {f"[{head}": name for head, name in heads.items() if listed}
        self._after_call = self._in_text | heads | dict.fromkeys((_CLOSE, "]", ",", ";"), "")
        self._at_start[_THINK] = ""
        self._expected, self._several, self._names = self._at_start, several, set(names) - set(strict)
        self._thought = ""
        """While a reply's opening thought lasts, its latest characters. A call that is rehearsed there stays text."""
        self._possible = list(self._expected)
        self._held = self._squeezed = ""
        """Text that may be the head of a call, and the same without white space."""
        self._block = ""
        """A call in tags that starts in some other way, which can be read only when it is whole."""
        self._in_arguments = False
        self._depth, self._quoted, self._escaped = 0, False, False
        self._content: list[str] = []
        self._deltas: list[dict[str, Any]] = []
        self.count = 0

    def read(self, text: str, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """The content that is certain, and OpenAI's deltas of calls."""
        for character in text:
            if self._thought:
                self._in_thought(character)
            else:
                (self._in_call if self._depth else self._in_block if self._block else self._text)(character)
        if last and self._block:
            self._end_block()
        if last and (self._squeezed or not self.count):
            self._content.append(self._held)
        content, deltas, self._content, self._deltas = "".join(self._content), self._deltas, [], []
        return content, [delta for delta in deltas if self._several or not delta["index"]]

    def _text(self, character: str) -> None:
        self._held += character
        if character.isspace():
            return
        self._squeezed += character
        if self._squeezed == _THINK and self._expected is self._at_start:
            self._content.append(self._held)
            self._thought = _THINK
            self._expect(self._at_start)
        elif self._squeezed in self._expected:
            if name := self._expected[self._squeezed]:
                self._begin(name, "{")
                self._depth, self._in_arguments = 2, True
            self._expect(self._after_call)
        elif self._expected is self._in_text and self._squeezed[0] != "<":
            self._give_up()
        else:
            self._possible = [head for head in self._possible if head.startswith(self._squeezed)]
            if not self._possible and self._squeezed.startswith(_OPEN + "{"):
                self._block = self._held
                self._expect(self._after_call)
            elif not self._possible:
                self._give_up()

    def _give_up(self) -> None:
        """The held text starts with content. A call may yet start further on in it."""
        held = self._held
        end = len(held) - len(held.lstrip()) + 1
        self._content.append(held[:end])
        self._expect(self._in_text)
        for character in held[end:]:
            self._text(character)

    def _in_thought(self, character: str) -> None:
        self._content.append(character)
        latest = (self._thought + character)[-len(_THOUGHT) :]
        self._thought = "" if latest == _THOUGHT else latest

    def _in_block(self, character: str) -> None:
        self._block += character
        if self._block.endswith(_CLOSE):
            self._end_block()

    def _end_block(self) -> None:
        block, self._block = self._block, ""
        try:
            call = json.loads(block.strip().removeprefix(_OPEN).removesuffix(_CLOSE))
        except (ValueError, RecursionError):
            call = {}
        if isinstance(name := call.get("name"), str) and name in self._names:
            arguments = call.get("arguments", call.get("parameters")) or {}
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            self._begin(name, text.encode(errors="backslashreplace").decode())
        else:
            self._content.append(block)
            self._expect(self._in_text)

    def _expect(self, heads: dict[str, str]) -> None:
        if heads is not self._expected or len(self._possible) < len(heads):
            self._possible = list(heads)
        self._expected, self._held, self._squeezed = heads, "", ""

    def _begin(self, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
        self._deltas.append({"index": self.count} | call)
        self.count += 1

    def _in_call(self, character: str) -> None:
        if character == "<" and not self._quoted:  # a brace is missing
            self._depth = 0
            self._text(character)
            return
        if self._in_arguments:
            self._deltas = self._deltas or [{"index": self.count - 1, "function": {"arguments": ""}}]
            self._deltas[-1]["function"]["arguments"] += character
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._quoted = not self._quoted
        elif self._quoted:
            self._escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
            self._in_arguments &= self._depth > 1
