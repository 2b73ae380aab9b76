"""Reads prompt files: JSON Lines, a JSON array (as ShareGPT is), or one prompt on each line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specfleet_api.generation import Message
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.text import read_text

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    "human": "user",
}
"""The OpenAI role for each role name that data sets use."""
_LOOKS_LIKE_JSON = re.compile(r"""\s*(\{\s*["'}]|\[\s*(["{\]]|$))""")
"""The start of a JSON object or array. Plain prompts such as `[INST] ...` and `{name} is ...` do not match."""
_NOT_SPACE = re.compile(r"\S")


@dataclass(frozen=True)
class Prompt:
    """The input of one request: a text, or the messages of a chat. `group` names its kind of task."""

    content: str | tuple[Message, ...]
    group: str | None = None

    @property
    def messages(self) -> tuple[Message, ...]:
        return (Message("user", self.content),) if isinstance(self.content, str) else self.content

    def conversation(self) -> list[dict[str, str]]:
        """Returns the messages for a request body, with only `role` and `content`.

        Some servers refuse an empty `tool_calls`, and some chat templates act on it.
        """
        return [{"role": message.role, "content": message.content} for message in self.messages]


def read_prompts(path: Path) -> list[Prompt]:
    """Every prompt in the file, in order. Raises `BenchError` with the place of the first bad one."""
    try:
        prompts = list(_parse(read_text(path), path.suffix.lower()))
    except ValueError as error:
        raise BenchError(f"{path}, {error}") from error
    if not prompts:
        raise BenchError(f"{path} holds no prompts")
    return prompts


def _parse(text: str, suffix: str) -> Iterator[Prompt]:
    if suffix not in (".json", ".jsonl", ".ndjson") and not _LOOKS_LIKE_JSON.match(text):
        # Not `splitlines`, which also splits at U+2028 and form feeds.
        yield from (Prompt(line.strip()) for line in text.split("\n") if line.strip())
        return
    for place, record in _records(text):
        try:
            prompt = _prompt(record)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from error
        if prompt is not None:
            yield prompt


def _records(text: str) -> Iterator[tuple[str, Any]]:
    """Yields each JSON value with its place in the file, for errors. A top-level array yields its items."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while found := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError as error:
            raise ValueError(f"line {line}: the JSON is nested too deeply") from error
        except json.JSONDecodeError as error:
            # A record that lacks its end is noticed only on the next line, which is not to blame.
            place = "" if error.lineno == line else f"line {error.lineno}, "
            problem = f"{error.msg.removesuffix(' at')} at {place}column {error.colno}"
            raise ValueError(f"line {line}: the JSON that starts here is broken ({problem})") from error
        if isinstance(value, list):
            if text[:start].strip() or _NOT_SPACE.search(text, end):
                raise ValueError(f'line {line}: an array must be the whole file; write a chat as {{"messages": [...]}}')
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _prompt(record: Any) -> Prompt | None:
    """Converts one record to a prompt. Returns None for a ShareGPT conversation that has no human turn."""
    if isinstance(record, str):
        return Prompt(_require_text(record, "the prompt"))
    if not isinstance(record, dict):
        raise ValueError(f"expected an object or a string, not {_excerpt(record)}")
    group = None if record.get("group") is None else str(record["group"])
    match record:
        case {"prompt": prompt} if prompt is not None:
            return Prompt(_require_text(prompt, '"prompt"'), group)
        case {"turns": turns} if turns is not None:
            if not isinstance(turns, list) or not turns:
                raise ValueError(f'"turns" must be a list of strings, not {_excerpt(turns)}')
            return Prompt(_require_text(turns[0], 'the first of "turns"'), group)
        case {"messages": messages} if messages is not None:
            return Prompt(_up_to_last_user_turn(tuple(_messages(messages, "messages"))), group)
        case {"conversations": messages}:
            # ShareGPT's dumps hold conversations that are empty or have only the model's side.
            for message in _messages(messages, "conversations"):
                if message.role == "user" and message.content.strip():
                    return Prompt(message.content, group)
            return None
        case {"prompt": None} | {"turns": None} | {"messages": None}:
            raise ValueError("the prompt is null")
    raise ValueError(f'expected "prompt", "turns", "messages" or "conversations" among the keys {_excerpt([*record])}')


def _up_to_last_user_turn(chat: tuple[Message, ...]) -> tuple[Message, ...]:
    """Drops any recorded answer at the end, which is the server's to write."""
    user_turns = [index for index, message in enumerate(chat) if message.role == "user"]
    if not user_turns:
        raise ValueError('"messages" has no message from the user')
    last = user_turns[-1]
    _require_text(chat[last].content, "the user's last message")
    return chat[: last + 1]


def _messages(value: Any, field: str) -> Iterator[Message]:
    if not isinstance(value, list):
        raise ValueError(f'"{field}" must be a list, not {_excerpt(value)}')
    return map(_message, value)


def _message(value: Any) -> Message:
    """Converts a message in OpenAI's form or in ShareGPT's."""
    match value:
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            if isinstance(content, list) and all(map(_is_text_part, content)):
                content = "\n".join(part["text"] for part in content)
            if not isinstance(content, str):
                raise ValueError(f"a message's content must be text, not {_excerpt(content)}")
            openai_role = _ROLES.get(role.strip().lower())
            if openai_role is None:
                raise ValueError(f"the role {_excerpt(role)} is not one of {', '.join(_ROLES)}")
            return Message(openai_role, content)
    raise ValueError(f'a message needs "role" and "content", or "from" and "value", not {_excerpt(value)}')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _require_text(value: Any, what: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{what} must be text that is not empty, not {_excerpt(value)}")
    return value


def _excerpt(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
