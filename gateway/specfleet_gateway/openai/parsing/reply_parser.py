"""Chooses the parsers for one reply to a chat, from its request and its format."""

from typing import NamedTuple

from specfleet_api.generation import Chunk, FinishReason
from specfleet_api.reply_formats import hermes
from specfleet_api.reply_formats.base import CallFormat, ObjectCalls, TaggedCalls
from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_gateway.openai.parsing.call_deltas import CallDeltas, Delta
from specfleet_gateway.openai.parsing.object_calls import ObjectCallParser
from specfleet_gateway.openai.parsing.tagged_calls import TaggedCallParser
from specfleet_gateway.openai.parsing.thoughts import ThoughtSplitter
from specfleet_gateway.openai.requests import ChatBody


class ReplyParts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Delta]


class ReplyParser:
    """Splits one reply as it arrives. A call inside the thought is part of the thought."""

    def __init__(self, body: ChatBody, first: Chunk) -> None:
        reply_format = _format_of(first)
        is_held_text = bool(body.structured_outputs.text_constraint())
        self._thoughts = ThoughtSplitter(reply_format, body.has_schema, keeps_space=is_held_text)
        self._calls = CallDeltas(body.parallel_tool_calls)
        self._call_parser = _call_parser(body, reply_format.calls, self._calls)
        form = reply_format.calls
        self._call_ends = [tag for tag in (form.end, form.outer_end) if tag] if isinstance(form, TaggedCalls) else []

    def ends_with_calls(self, last: Chunk) -> bool:
        """Whether the reply has calls for the client to make. It has none if a stop string has cut one short."""
        if last.finish_reason != FinishReason.STOP or not self._calls.count:
            return False
        return not last.stop_string or self._calls.last_is_whole

    def feed(self, text: str, chunk: Chunk) -> ReplyParts:
        """Takes the next piece, which ends with that chunk, and returns what has become certain."""
        finish_reason = chunk.finish_reason
        if chunk.stop_string and not any(tag in chunk.stop_string for tag in self._call_ends):
            finish_reason = FinishReason.LENGTH  # To a parser, both mean that the model had more to write.
        reasoning, rest = self._thoughts.feed(text, last=bool(finish_reason))
        if self._call_parser is None:
            return ReplyParts(reasoning, rest, [])
        content = self._call_parser.feed(rest, finish_reason)
        return ReplyParts(reasoning, content, self._calls.take())


def _format_of(chunk: Chunk) -> ReplyFormat:
    if chunk.reply_format:
        return ReplyFormat.parse(chunk.reply_format)
    # During an upgrade, the engine may be of a release that has only one format.
    return ReplyFormat(start=Start.THOUGHT if chunk.in_thought else Start.EITHER)


def _call_parser(
    body: ChatBody, form: CallFormat | None, calls: CallDeltas
) -> ObjectCallParser | TaggedCallParser | None:
    functions = [tool.function for tool in body.callable_tools]
    if not functions:
        return None
    strict = [function.name for function in functions if function.strict]
    if body.has_schema:  # It makes any model write its calls as JSON objects.
        form = None
    if isinstance(form, TaggedCalls):
        return TaggedCallParser(form, {each.name: each.parameters or {} for each in functions}, strict, calls)
    parser = ObjectCallParser(
        form if isinstance(form, ObjectCalls) else hermes.CALLS,
        [function.name for function in functions],
        calls,
        allow_list=body.response_format.type != "text" or body.tool_choice == "required",
        strict=strict,
    )
    if body.calls_key:
        parser.expect_calls_under(body.calls_key, or_bare=body.response_format.type == "json_object")
    return parser
