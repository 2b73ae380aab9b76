"""Keeps the tokens that structure a prompt out of a conversation's own text.

A template may delete, trim, join or recase the text, so what will spell a token cannot be known before it has run.
A marker therefore goes behind each character of the text that could begin one. A token that the template's output
still spells is then the template's own, and the markers are taken out again before the prompt is encoded.

A token that begins with a letter or a space is marked only where the text spells all of it, since a marker behind each
letter would change the words that a template compares. So a template's edits could still make such a token.
"""

import copy
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from os.path import commonprefix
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
_ROLES_WITH_TAGS = ("system", "assistant")
"""A system message may teach the tags of thoughts and calls, and an assistant's may hold those that the model wrote."""
_TAG = re.compile(r"<.+>|\[.+\]")
_TAG_IN_SOURCE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]")
_OPEN_TAG_IN_SOURCE = re.compile(r"""[<\[][^<>\[\]\s'"{]*(?=['"]|\{\{)""")
"""The beginning of a tag that a template completes with a value, as in `'<' ~ key ~ '>'` or `<|{{ role }}|>`."""
_NAME_IN_SOURCE = re.compile(r"""[.'"](\w+)""")
_REST_OF_TAG = re.compile(r"[^<>\[\]]*+(?![<\[])")
_LETTER = re.compile(r"[^\W_]")
_NO_LETTERS = re.compile(r"[\W_]+")


def new_marker() -> str:
    """Returns a random string of digits, which neither a change of case nor JSON's escapes alter."""
    return f"{secrets.randbelow(10**20):020}"


class ControlTokens:
    """The special tokens, and the added ones that are tags of the chat template or of a reply.

    Many tokenizers do not mark such tags as special. DeepSeek's does not even mark those that begin a turn.
    """

    def __init__(self, added: Mapping[int, Any], template: str) -> None:
        """`added` has the tokenizer's `AddedToken`s by their ids, and `template` is the chat template's source."""
        ordinary = [token.content for token in added.values() if not token.special]
        self.tags = [text for text in ordinary if text in _REPLY_TAGS or (_TAG.fullmatch(text) and text in template)]
        """Those that are not special."""
        self.texts = {index: each.content for index, each in added.items() if each.special or each.content in self.tags}
        self.pattern = re.compile(_any_of(self.texts.values()))
        self._reply_tags = re.compile(_any_of(_REPLY_TAGS.intersection(ordinary)))
        self._beginnings = _beginnings(list(self.texts.values()), template)
        self._completions = _completions(list(self.texts.values()), template)
        self._template_names = frozenset(_NAME_IN_SOURCE.findall(template))

    def escape(self, chat: Chat, marker: str) -> tuple[Chat, Callable[[str], str]]:
        """Returns the chat, and a function for each of its strings that puts the marker in."""
        shield = new_marker()

        def shielded(message: Message) -> Message:
            if message.role not in _ROLES_WITH_TAGS:
                return message
            return replace(message, content=_break_up(self._reply_tags, message.content, shield))

        def clean(text: str) -> str:
            if self._completes_a_token(text):
                text = _LETTER.sub(lambda letter: letter[0] + marker, text, count=1)
            marked = _break_up(self._beginnings, text, marker)
            return marked.replace(marker + shield, "").replace(shield, "")

        return replace(chat, messages=tuple(map(shielded, chat.messages))), clean

    def has_strays(self, tokens: list[int], marked_prompt: str) -> bool:
        """Whether the prompt's tokens have a control token that the template did not write."""
        encoded = Counter(self.texts[token] for token in tokens if token in self.texts)
        return not encoded <= Counter(self.pattern.findall(marked_prompt))

    def _completes_a_token(self, text: str) -> bool:
        """Whether the text could end a token that the template begins. A name that it looks up must stay as it is."""
        if not self._completions or text in self._template_names:
            return False
        return _letters(text) in self._completions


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
        self._aliases = {text: f"<{secrets.token_hex(12)}>" for text in controls.texts.values()}
        self.backend.add_tokens([_renamed(added[index], self._aliases[text]) for index, text in controls.texts.items()])
        self.original_ids = {
            self.backend.token_to_id(self._aliases[text]): index for index, text in controls.texts.items()
        }
        """A control token's id, by that of its alias."""

    def with_aliases(self, text: str) -> str:
        return self._pattern.sub(lambda token: self._aliases[token[0]], text)


def _renamed(token: Any, content: str) -> Any:
    return AddedToken(content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)


def _beginnings(tokens: list[str], template: str) -> re.Pattern[str]:
    """Matches each sign that a token begins with, and the first character of any other token, even inside another.

    It leaves out the template's tags that are no tokens, since the template may look for them in a message.
    """
    beginnings = {token if token[0].isalnum() or token[0].isspace() else token[0] for token in tokens}
    folded = [token.casefold() for token in tokens]
    plain_tags = [
        tag
        for tag in set(_TAG_IN_SOURCE.findall(template))
        if not any(token.startswith(tag.casefold()) or tag.casefold().startswith(token) for token in folded)
    ]
    return re.compile(f"(?!{_any_of(plain_tags)})(?={_any_of(beginnings)}).", re.DOTALL)


def _completions(tokens: list[str], template: str) -> set[str]:
    """Returns the letters of each value that would make a token of a tag which the template leaves open."""
    open_tags = set(_OPEN_TAG_IN_SOURCE.findall(template))
    return {_letters(token[len(tag) :]) for tag in open_tags for token in tokens if token.startswith(tag)} - {""}


def _letters(text: str) -> str:
    """Returns the letters and digits that the text would add to an open tag. A template may edit the other signs."""
    rest = _REST_OF_TAG.match(text)
    return _NO_LETTERS.sub("", rest[0]).casefold() if rest else ""


def _any_of(texts: Iterable[str]) -> str:
    """Returns a regular expression for the longest of the texts. It is a trie, so thousands cost as little as a few."""
    remaining = sorted(set(texts))
    if not remaining:
        return "(?!)"  # It matches nothing.
    prefix = commonprefix(remaining)  # noqa: RUF071
    endings = [text.removeprefix(prefix) for text in remaining]
    branches = [_any_of(group) for _, group in groupby(filter(None, endings), key=lambda ending: ending[0])]
    if not branches:
        return re.escape(prefix)
    return f"{re.escape(prefix)}(?:{'|'.join(branches)}){'?' if '' in endings else ''}"


def _break_up(pattern: re.Pattern[str], text: str, marker: str) -> str:
    return pattern.sub(lambda token: token[0][0] + marker + token[0][1:], text)
