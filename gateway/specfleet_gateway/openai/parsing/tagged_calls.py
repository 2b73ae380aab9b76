"""Finds the calls of a format that writes the tool's name in a header, and streams their arguments as JSON."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from specfleet_api.generation import FinishReason
from specfleet_api.reply_formats.base import ParameterTags, QuotedStrings, TaggedCalls
from specfleet_gateway.openai.parsing.arguments import parameter_types, requote, to_json, typed_value
from specfleet_gateway.openai.parsing.call_deltas import Braces, CallDeltas
from specfleet_gateway.openai.parsing.text_stream import Reading, TextStream, TrimmedText

Schemas = Mapping[str, dict[str, Any]]
"""The schema of each tool's arguments, by the tool's name."""


class TaggedCallParser:
    """Splits one answer into content and calls. The arguments of the `strict` tools are JSON in any format."""

    def __init__(self, form: TaggedCalls, tools: Schemas, strict: Collection[str], calls: CallDeltas) -> None:
        self._reader = _Reader(form, tools, strict, calls)
        self._parser = self._reader.read()  # Kept outside the reader, or the two would form a reference cycle.

    def feed(self, text: str, finish_reason: FinishReason | None) -> str:
        """Takes the next piece, and returns the text that is now certain to be content."""
        reader = self._reader
        reader.cut_short = finish_reason == FinishReason.LENGTH
        reader.stream.feed(text, bool(finish_reason), self._parser)
        return reader.content.take()


class _Reader:
    def __init__(self, form: TaggedCalls, tools: Schemas, strict: Collection[str], calls: CallDeltas) -> None:
        self.stream = TextStream()
        self.content = TrimmedText()
        self.cut_short = False
        self._form = form
        self._header = form.header
        self._tools = tools
        self._strict = strict
        self._calls = calls
        self._boundaries = (form.end, form.outer_end, form.outer_start, form.start)
        """Each ends a call's arguments, since a model may leave out a tag."""

    def read(self) -> Reading[None]:
        stream = self.stream
        while (yield from stream.until((self._form.outer_start, self._form.start), self.content.add)):
            header = yield from stream.match(self._header)
            if header and header["name"] in self._tools:
                written = stream.take(header.end()) + (yield from stream.space())
                if (yield from self._is_at_arguments()):
                    self.content.drop_space()
                    yield from self._read_call(header["name"])
                else:
                    self.content.add(written)
            else:
                self.content.add(stream.take(1))
        if not self._calls.count:
            self.content.keep_space()

    def _is_at_arguments(self) -> Reading[bool]:
        """Whether a call's arguments or its end come next. If not, the model has only mentioned the header."""
        tags = self._form.arguments
        starts = ("{", tags.start if isinstance(tags, ParameterTags) else "", *self._boundaries)
        return (yield from self.stream.is_at(*filter(None, starts))) or not (yield from self.stream.piece())

    def _read_call(self, name: str) -> Reading[None]:
        stream = self.stream
        form = self._form
        self._calls.start(name)
        if isinstance(form.arguments, QuotedStrings) and name not in self._strict:
            pieces: list[str] = []
            yield from stream.until([form.end], pieces.append)
            self._calls.add_arguments(requote("".join(pieces).strip(), form.arguments.quote))
        elif (yield from stream.is_at("{")):
            yield from self._read_json()
        else:
            yield from self._read_parameters(self._tools[name])
        if form.end:
            yield from stream.until(self._boundaries)
            yield from stream.skip(form.end)
        self.content.add((yield from stream.space()))
        if form.outer_end and (yield from stream.skip(form.outer_end)):
            self.content.drop_space()

    def _read_json(self) -> Reading[None]:
        braces = Braces()
        while text := (yield from self.stream.piece()):
            for index, character in enumerate(text):
                is_tag = braces.begins_tag(character)
                braces.push(character)
                if is_tag or not braces.depth:
                    self._calls.add_arguments(self.stream.take(index if is_tag else index + 1))
                    return
            self._calls.add_arguments(self.stream.take(len(text)))

    def _read_parameters(self, schema: dict[str, Any]) -> Reading[None]:
        """Reads the parameters that are in tags, of which there may be none."""
        stream = self.stream
        tags = self._form.arguments
        self._calls.add_arguments("{")
        if isinstance(tags, ParameterTags):
            pattern = re.compile(tags.key)
            comma = ""
            while (yield from stream.until((tags.start, *self._boundaries))) == tags.start:
                stream.take(len(tags.start))
                key = yield from stream.match(pattern)
                if key:
                    stream.take(key.end())
                    self._calls.add_arguments(f"{comma}{to_json(key['key'])}: ")
                    yield from self._read_value(tags, _types(key, schema))
                    comma = ", "
        yield from self._close("}")

    def _read_value(self, tags: ParameterTags, types: set[str]) -> Reading[None]:
        """A string is streamed, since it may be a whole file. Any other value is known only at its end."""
        stream = self.stream
        add = self._calls.add_arguments
        ends = (tags.padding + tags.end, tags.end)
        yield from stream.skip(tags.padding)
        if types == {"string"}:
            add('"')
            end = yield from stream.until(ends, lambda text: add(to_json(text)[1:-1]))
            yield from self._close('"')
        else:
            pieces: list[str] = []
            end = yield from stream.until(ends, pieces.append)
            yield from self._close(typed_value("".join(pieces), types))
        stream.take(len(end))

    def _close(self, text: str) -> Reading[None]:
        """Completes a value, unless the reply was cut short in it. Such a call must not look whole."""
        if (yield from self.stream.piece()) or not self.cut_short:
            self._calls.add_arguments(text)


def _types(key: re.Match[str], schema: dict[str, Any]) -> set[str]:
    """Returns the types that a value may have, by its tag if that says, and by the tool's schema otherwise."""
    is_string = key.groupdict().get("is_string")
    if is_string is None:
        return parameter_types(schema, key["key"])
    return {"string"} if is_string == "true" else set()
