"""Converts a conversation into the input of a chat template."""

from collections.abc import Callable
from dataclasses import replace
from inspect import signature
from typing import Any

from transformers import PreTrainedTokenizerBase

from specfleet_api.generation import MAX_TOOLS, Chat, InvalidRequest, Message, ToolCall
from specfleet_api.util.jsontext import read_json

TemplateInput = dict[str, Any]
"""The arguments of transformers' `apply_chat_template`."""

COMMON_ROLES = ("system", "user", "assistant", "tool")
"""A template may make a token of these names, as in `<|user|>`. Any other role is the client's text."""
_THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The names under which templates take `Chat.thinking`."""
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""The names under which templates take `Message.reasoning`."""
_RESERVED_NAMES = {"messages", "conversations", *signature(PreTrainedTokenizerBase.apply_chat_template).parameters}
"""They would steer transformers and not the template. With `chat_template`, a client could run a program of its own."""
_TOKEN_SUFFIX = "_token"
"""That of `eos_token` and its kin. A template writes them for each message, so a long one would multiply the prompt."""
_MAX_CALL_NAME_CHARS = 256
"""A template may write a call's name again for each result."""


def template_input(chat: Chat, clean: Callable[[str], str] = str) -> TemplateInput:
    """Returns the conversation in OpenAI's form, with each of the client's strings passed through `clean`."""
    return {name: _cleaned(value, clean) for name, value in _variables(chat).items()} | {
        "conversation": _messages(chat, clean),
        "tools": _cleaned(_tools(chat), clean) or None,
        "documents": _cleaned(_objects(chat.documents, "documents"), clean) or None,
        "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        "continue_final_message": chat.continue_final_message,
    }


def turns_thinking_off(chat: Chat) -> bool:
    """Whether `Chat.thinking` does, and no variable of the client's overrides it."""
    return chat.thinking is False and not any(map(_variables(chat).get, _THINKING_SWITCHES))


def _variables(chat: Chat) -> dict[str, Any]:
    given = read_json(chat.template_kwargs or "{}", "chat_template_kwargs")
    if not isinstance(given, dict):
        raise InvalidRequest("chat_template_kwargs", "chat_template_kwargs must be an object")
    reserved = sorted(name for name in given if name in _RESERVED_NAMES or name.endswith(_TOKEN_SUFFIX))
    if reserved:
        raise InvalidRequest("chat_template_kwargs", f"chat_template_kwargs cannot set {reserved[0]!a:.80}")
    variables: dict[str, Any] = {} if chat.thinking is None else dict.fromkeys(_THINKING_SWITCHES, chat.thinking)
    if chat.reasoning_effort:
        variables["reasoning_effort"] = chat.reasoning_effort
    return variables | given


def _tools(chat: Chat) -> list[dict[str, Any]]:
    tools = _objects(chat.tools, "tools")
    if len(tools) > MAX_TOOLS:
        raise InvalidRequest("tools", f"tools must be a list of at most {MAX_TOOLS} objects")
    for function in (tool["function"] for tool in tools if isinstance(tool.get("function"), dict)):
        # Hermes's template fails without these.
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
    return tools


def _objects(text: str, param: str) -> list[dict[str, Any]]:
    objects = read_json(text or "[]", param)
    if not (isinstance(objects, list) and all(isinstance(each, dict) for each in objects)):
        raise InvalidRequest(param, f"{param} must be a list of objects")
    return objects


def one_call_each(chat: Chat) -> Chat:
    """Splits each message with several tool calls into one for each call, followed by that call's result.

    Llama 3's template refuses a message with several calls, and gpt-oss's drops all but the first.
    """
    turns: list[list[Message]] = []
    by_call: dict[str, list[Message]] = {}
    for message in chat.messages:
        if message.tool_calls:
            by_call = {}
            for index, call in enumerate(message.tool_calls):
                base = Message(message.role, "") if index else message
                turns.append([replace(base, tool_calls=(call,))])
                by_call[call.id] = turns[-1]
        elif message.tool_call_id and message.tool_call_id in by_call:
            by_call[message.tool_call_id].append(message)
        else:
            turns.append([message])
            by_call = {}
    return replace(chat, messages=tuple(message for turn in turns for message in turn))


def _messages(chat: Chat, clean: Callable[[str], str]) -> list[dict[str, Any]]:
    """Gives each result the name of its tool, which some templates show."""
    messages = []
    names: dict[str, str] = {}
    for message in chat.messages:
        if any(len(call.name) > _MAX_CALL_NAME_CHARS for call in message.tool_calls):
            raise InvalidRequest(
                "messages", f"messages has a call whose name is over {_MAX_CALL_NAME_CHARS} characters"
            )
        names |= {call.id: call.name for call in message.tool_calls}
        name = names.get(message.tool_call_id) if message.role == "tool" else None
        messages.append(_message(message, clean) | ({"name": clean(name)} if name else {}))
    return messages


def _message(message: Message, clean: Callable[[str], str]) -> dict[str, Any]:
    role = message.role if message.role in COMMON_ROLES else clean(message.role)
    calls = [_call(call, clean) for call in message.tool_calls]
    optional = {"tool_calls": calls, "tool_call_id": clean(message.tool_call_id), "name": clean(message.name)}
    optional |= dict.fromkeys(_REASONING_KEYS, clean(message.reasoning))
    return {"role": role, "content": clean(message.content)} | {key: value for key, value in optional.items() if value}


def _call(call: ToolCall, clean: Callable[[str], str]) -> dict[str, Any]:
    function = {"name": clean(call.name), "arguments": _cleaned(_arguments(call.arguments), clean)}
    return {"id": clean(call.id), "type": "function", "function": function}


def _arguments(text: str) -> Any:
    """Parses a call's arguments. Broken JSON stays text, since a model may write it and the chat must go on."""
    try:
        return read_json(text or "{}", "messages")
    except InvalidRequest:
        return text


def _cleaned(value: Any, clean: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {clean(key): _cleaned(each, clean) for key, each in value.items()}
    if isinstance(value, list):
        return [_cleaned(each, clean) for each in value]
    return clean(value) if isinstance(value, str) else value
