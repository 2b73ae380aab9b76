"""Keeps the tokens that structure a prompt out of a conversation's own text."""

import copy
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken

from specfleet_api.generation import Chat, Message
from specfleet_api.reply_formats.registry import CALL_FORMATS, THOUGHT_FORMATS

_REPLY_TAGS = {
    *(marker for each in THOUGHT_FORMATS for marker in each.markers),
    *(marker for each in CALL_FORMATS for marker in each.markers),
    "<tool_response>",
    "</tool_response>",
}
_TAG = re.compile(r"<.+>|\[.+\]")
_ROLES_WITH_TAGS = ("system", "assistant")
"""A system message may teach the tags of thoughts and calls, and an assistant's may hold those that the model wrote."""


class ControlTokens:
    """The special tokens, and the added ones that are tags of the chat template or of a reply.

    Many tokenizers do not mark such tags as special. DeepSeek's does not even mark those that begin a turn.
    """

    def __init__(self, added: Iterable[Any], template: str) -> None:
        """`added` has the tokenizer's `AddedToken`s, and `template` is the chat template's source."""
        is_special = {token.content: token.special for token in added}
        ordinary = [text for text, special in is_special.items() if not special]
        self.tags = [text for text in ordinary if text in _REPLY_TAGS or (_TAG.fullmatch(text) and text in template)]
        """Those that are not special."""
        self.pattern = _any_of([*self.tags, *filter(is_special.get, is_special)])
        self._reply_tags = _any_of(_REPLY_TAGS.intersection(ordinary))

    def escape(self, chat: Chat, marker: str) -> tuple[Chat, Callable[[str], str]]:
        """Returns the chat, and a function for each of its strings that breaks up control tokens with the marker."""
        shield = secrets.token_hex(12)

        def shielded(message: Message) -> Message:
            if message.role not in _ROLES_WITH_TAGS:
                return message
            return replace(message, content=_break_up(self._reply_tags, message.content, shield))

        def clean(text: str) -> str:
            return _break_up(self.pattern, text, marker).replace(shield, "")

        return replace(chat, messages=tuple(map(shielded, chat.messages))), clean


class LiteralTokenizer:
    """A copy of a tokenizer that encodes a control token's spelling as text, and knows the token by a secret alias.

    So a prompt is still encoded in one piece, and the rules for the white space around each token hold.
    """

    def __init__(self, tokenizer: Any, controls: ControlTokens) -> None:
        self.backend = copy.deepcopy(tokenizer)
        self.backend.add_special_tokens(controls.tags)
        self.backend.encode_special_tokens = True
        self._pattern = controls.pattern
        added = tokenizer.get_added_tokens_decoder()
        tokens = {index: token for index, token in added.items() if controls.pattern.fullmatch(token.content)}
        self._aliases = {token.content: f"<{secrets.token_hex(12)}>" for token in tokens.values()}
        self.backend.add_tokens([_renamed(token, self._aliases[token.content]) for token in tokens.values()])
        self.original_ids = {
            self.backend.token_to_id(self._aliases[token.content]): index for index, token in tokens.items()
        }
        """A control token's id, by that of its alias."""

    def with_aliases(self, text: str) -> str:
        return self._pattern.sub(lambda token: self._aliases[token[0]], text)


def _renamed(token: Any, content: str) -> Any:
    return AddedToken(content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({longest_first or '(?!)'})")  # (?!) matches nothing.


def _break_up(pattern: re.Pattern[str], text: str, marker: str) -> str:
    return pattern.sub(lambda token: token[0][0] + marker + token[0][1:], text)
