"""Finds out how a chat template takes tools, and fits a conversation to it.

A template silently drops what it does not know, and calls in an unknown format would reach the client as text. So
nothing is assumed: a probe is rendered, and must show the tool, the calls and their results.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from specfleet_api.generation import Chat, InvalidRequest, Message, ToolCall
from specfleet_api.reply_formats import hermes
from specfleet_api.reply_formats.base import CallFormat
from specfleet_api.reply_formats.registry import CALL_FORMATS
from specfleet_engine.tokenizer.chat_template import TemplateInput, one_call_each, template_input
from specfleet_engine.tokenizer.thinking import Render

_TOOL_VARIABLES = ("tools", "xml_tools")
_TOOLLESS_TEMPLATES = ("<start_of_turn>", "Reasoning Mode: ")
"""Marks of Gemma 3's template and of Unsloth's for SmolLM3. They lack tools, but the models call those of a prompt."""
_SHORT_ID_CHARS = 9

_NAME = "probe"
_VALUES = ("1", "24680")
"""The argument of each of the probe's calls."""
_DESCRIPTION = "The description of a probe."
_RESULT = "The result"
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}, "required": []}
_FUNCTION = {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])
_QUESTION = Message("user", "The question.")


@dataclass(frozen=True)
class ToolSupport:
    """What a template needs in order to show tools, calls and results."""

    format: CallFormat
    tools_variable: str = "tools"
    """The variable that takes the tools. If it is empty, they are described in the system message."""
    arguments_as_text: bool = False
    calls_in_content: bool = False
    """Whether the template does not write calls, so that they go into the message's content."""
    results_as_user: bool = False
    """Whether it has no role for tools."""
    one_call_each: bool = False
    """Whether it refuses or drops a message's second call."""
    content_or_thought: bool = False
    """Whether it refuses a message with calls that has both content and a thought."""

    def template_input(self, chat: Chat, clean: Callable[[str], str] = str) -> TemplateInput:
        """Like the function of that name. What is added here is not cleaned, so its special tokens count."""
        chat = replace(chat, messages=tuple(map(self._fit_message, chat.messages)))
        arguments = template_input(one_call_each(chat) if self.one_call_each else chat, clean)
        messages = list(map(self._fit_calls, arguments["conversation"]))
        if self.results_as_user:
            messages = _results_as_user(messages)
        tools = arguments.pop("tools")
        if self.tools_variable:
            arguments[self.tools_variable] = tools
        elif tools:
            messages = self._with_instructions(messages, self._describe(tools))
        return arguments | {"conversation": messages}

    def _fit_message(self, message: Message) -> Message:
        if self.format.short_ids:
            calls = tuple(call._replace(id=_short_id(call.id)) for call in message.tool_calls)
            answered = _short_id(message.tool_call_id) if message.role == "tool" else ""
            message = replace(message, tool_calls=calls, tool_call_id=answered)
        if self.content_or_thought and message.tool_calls and message.content and message.reasoning:
            message = replace(message, content="", reasoning=f"{message.reasoning}\n{message.content}")
        return message

    def _fit_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if not (self.arguments_as_text or self.calls_in_content) or "tool_calls" not in message:
            return message
        functions = [call["function"] for call in message["tool_calls"]]
        for function in functions:
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if self.calls_in_content:
            del message["tool_calls"]
            calls = self._write([(function["name"], function["arguments"]) for function in functions])
            message["content"] = "\n".join(filter(None, (message["content"], calls)))
        return message

    def _with_instructions(self, messages: list[dict[str, Any]], instructions: str) -> list[dict[str, Any]]:
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
        if self.results_as_user:  # Such a template may have no role for the system either.
            return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": instructions}, *messages]

    def _describe(self, tools: list[dict[str, Any]]) -> str:
        listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
        example = self._write([("TOOL_NAME", '{"PARAMETER": "VALUE"}')])
        return (
            f"## Tools\n\nYou can call these tools. Each has a JSON schema for its arguments.\n\n{listed}\n\n"
            f"To call a tool, write exactly this form and then wait for the result:\n\n{example}\n\n"
            "If you need no tool, answer directly."
        )

    def _write(self, calls: list[tuple[str, str]]) -> str:
        assert self.format.write
        return self.format.write(calls)


def _short_id(call_id: str) -> str:
    if len(call_id) == _SHORT_ID_CHARS and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:_SHORT_ID_CHARS]


def _results_as_user(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Joins each run of results, and a user's message that follows it, into one message, since roles must alternate."""
    joined: list[dict[str, Any]] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if after_result and message["role"] == "user":
            joined[-1]["content"] += f"\n{message['content']}"
        else:
            joined.append(message)
        after_result = is_result
    return joined


def probe_tools(template: str, render: Render) -> ToolSupport | None:
    """Returns the first way in which the template serves tools, if any. `template` is its source."""

    def rendered(support: ToolSupport, chat: Chat) -> str:
        try:
            return render(support.template_input(chat))
        except InvalidRequest:
            return ""

    def works(support: ToolSupport, call_count: int = 1, content: str = "", reasoning: str = "") -> bool:
        text = rendered(support, _probe(call_count, content, reasoning))
        shown = (_DESCRIPTION, _RESULT, *_VALUES[:call_count])
        return all(each in text for each in shown) and bool(re.search(support.format.probe_pattern(_NAME), text))

    for support in _candidates(template, rendered):
        if works(support):
            return replace(
                support,
                one_call_each=not works(support, call_count=2),
                content_or_thought=not works(support, content="A remark.", reasoning="A thought."),
            )
    return None


def _candidates(template: str, rendered: Callable[[ToolSupport, Chat], str]) -> Iterator[ToolSupport]:
    """Yields the ways to try, starting with those that leave the most to the template."""
    for as_text, form in product((False, True), CALL_FORMATS):
        yield ToolSupport(form, arguments_as_text=as_text)
    # The template may yet name its format, in what it tells the model or in its source.
    for variable in (*_TOOL_VARIABLES, ""):
        prompt = rendered(ToolSupport(hermes.CALLS, variable), Chat((_QUESTION,), _TOOLS)) if variable else ""
        evidence = "".join((template + prompt).split())
        for form in CALL_FORMATS:
            if form.signature and all(text in evidence for text in form.signature):
                yield ToolSupport(form, variable, calls_in_content=True)
    if any(mark in template for mark in _TOOLLESS_TEMPLATES):
        yield ToolSupport(hermes.CALLS, tools_variable="", calls_in_content=True, results_as_user=True)


def _probe(call_count: int, content: str, reasoning: str) -> Chat:
    calls = tuple(ToolCall(f"call0000{index}", _NAME, f'{{"x": {_VALUES[index]}}}') for index in range(call_count))
    results = (Message("tool", _RESULT, tool_call_id=call.id) for call in calls)
    return Chat((_QUESTION, Message("assistant", content, calls, reasoning=reasoning), *results), _TOOLS)
