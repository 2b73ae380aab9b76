"""A model's tokenizer and chat template."""

import copy
import hashlib
import json
import re
import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from specfleet_api.cache_scope import shared_part
from specfleet_api.generation import BareText, Chat, InvalidRequest, Message, Prompt, PromptTooLong
from specfleet_api.settings import StartupError
from specfleet_api.thought import THOUGHT_END, THOUGHT_START
from specfleet_engine.tokenizer.chat_template import one_call_each, supports_tools, template_input
from specfleet_engine.tokenizer.loader import load_tokenizer
from specfleet_engine.tokenizer.thinking import Thinking, probe_thinking


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character stands for in a byte-level vocabulary, such as GPT-2's.

    A printable byte is its own Latin-1 character. The others take the characters from U+0100 on, in order.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(0x100)) - printable)
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_BYTE_OF_CHARACTER = _byte_level_alphabet()
_PIECEWISE_DECODERS = (
    ["ByteLevel"],
    ["Metaspace"],
    ["Replace", "ByteFallback", "Fuse"],
    ["Replace", "ByteFallback", "Fuse", "Strip"],
)
"""The decoders of GPT-2 and SentencePiece vocabularies. Only at the start of a text do they look beyond a token."""
_TRAILING_SPACE_TOKENS = 16
"""How many tokens of white space may follow the opening of a thought at the end of a prompt."""


class Tokenizer:
    """Turns prompts and conversations into token ids, and ids into text. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._hf_tokenizer = load_tokenizer(folder)
            self._tokenizer = self._hf_tokenizer.backend_tokenizer
        except StartupError:
            raise
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise StartupError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary: dict[int, str] = {index: token for token, index in self._tokenizer.get_vocab().items()}
        self.size = max(self.vocabulary, default=-1) + 1
        self.longest_token = max(map(len, self.vocabulary.values()), default=0)
        """The length of the longest token, in characters."""
        self.eos_token_id: int | None = self._hf_tokenizer.eos_token_id
        added = self._tokenizer.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self._token_bytes: dict[int, bytes] = {}
        self._whole_texts: dict[int, str] = {}
        decoder = json.loads(self._tokenizer.decoder.__getstate__()) if self._tokenizer.decoder else {"type": None}
        self._is_piecewise = [step["type"] for step in decoder.get("decoders", [decoder])] in _PIECEWISE_DECODERS
        self._is_byte_level = "ByteLevel" in str(self._tokenizer.decoder)
        special_ids = {token.content: index for index, token in added.items() if token.special}
        specials = list(special_ids)
        self.hidden_ids = frozenset(special_ids[text] for text in specials if text not in (THOUGHT_START, THOUGHT_END))
        """The special tokens, which a reply's text leaves out. A thought's tags stay, to tell it from the answer."""
        if len(self.vocabulary) <= len(specials):
            raise StartupError(f"the tokenizer.json or tokenizer.model in {folder} has no ordinary tokens")
        longest_first = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        self._special_pattern = re.compile(f"({longest_first or '(?!)'})")  # (?!) matches nothing.

    @cached_property
    def digest(self) -> str:
        """A hash of the vocabulary, by which an engine checks that a draft worker has the same tokens."""
        return hashlib.sha256(repr(sorted(self.vocabulary.items())).encode()).hexdigest()

    def to_json(self) -> str:
        """Returns the tokenizer in the format of tokenizer.json."""
        return str(self._tokenizer.to_str())

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for, which may be only a part of a character."""
        if token not in self._token_bytes:
            self._token_bytes[token] = self._spell(token)
        return self._token_bytes[token]

    def _spell(self, token: int) -> bytes:
        text = self.vocabulary.get(token, "")
        if token in self._added_ids:
            return text.encode()
        if self._is_byte_level and _BYTE_OF_CHARACTER.keys() >= set(text):
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, text))
        # SentencePiece writes a single byte as <0xNN>, and a space as U+2581.
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", text)
        return bytes.fromhex(byte[1]) if byte else text.replace("\u2581", " ").encode()

    def whole_text(self, token: int) -> str:
        """Returns the text that a token adds after another whole token. It is empty unless this one is whole too.

        A whole token is an ordinary one of complete characters, under a decoder that treats each token by itself.
        """
        if token not in self._whole_texts:
            once, twice = (self._tokenizer.decode([token] * count) for count in (1, 2))
            whole = self._is_piecewise and once and "\ufffd" not in twice and token not in self._added_ids
            self._whole_texts[token] = twice[len(once) :] if whole else ""
        return self._whole_texts[token]

    def check_size(self, prompt: Prompt, limit_tokens: int) -> None:
        """Refuses a prompt that cannot fit, without the time and memory that tokenising it would take."""
        if isinstance(prompt, Chat):
            param = "messages"
            size = sum(map(len, prompt.texts())) + self.longest_token * len(prompt.messages)
        else:
            param = "prompt"
            size = len(prompt)
        if size > limit_tokens * self.longest_token:
            raise PromptTooLong.of(param, limit_tokens)

    def encode(self, prompt: Prompt) -> list[int]:
        """Returns the token ids of a text, of a conversation under the chat template, or of a tuple of ids."""
        if isinstance(prompt, tuple):
            return self.check_ids(prompt, "prompt")
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt)
        return _encode(self._tokenizer, prompt, "prompt", add_special_tokens=not isinstance(prompt, BareText))

    def count_shared_tokens(self, chat: Chat, tokens: list[int]) -> int:
        """Returns how many of a conversation's first `tokens` follow from its tools and leading system messages alone.

        It renders those with a stand-in for the user's turn, since a template may refuse them on their own, or write
        them into that turn. Only the tokens that come before the stand-in, and are the same in both, count.
        """
        head = shared_part(chat)
        stand_in = secrets.token_hex(12)
        marker = secrets.token_hex(12)
        try:
            text = self._render_escaped(replace(head, messages=(*head.messages, Message("user", stand_in))), marker)
        except InvalidRequest:
            return 0
        # The last token may merge with the user's text, and whether it did must not show.
        shared = self._encode_escaped(text[: max(0, text.find(stand_in))], marker)[:-1]
        for index, (expected, token) in enumerate(zip(shared, tokens, strict=False)):
            if expected != token:
                return index
        return min(len(shared), len(tokens))

    def ends_in_thought(self, tokens: list[int]) -> bool:
        """Returns whether a prompt ends with the opening of a thought."""
        opening = self.thinking.opening
        tail = self.decode(tokens[-len(opening.encode()) - _TRAILING_SPACE_TOKENS :])
        return tail.rstrip().endswith((THOUGHT_START, opening))

    @cached_property
    def thinking(self) -> Thinking:
        return probe_thinking(str(self._hf_tokenizer.chat_template), self._render)

    def decode(self, tokens: Iterable[int], *, skip_special: bool = False) -> str:
        return str(self._tokenizer.decode(self.check_ids(tokens, "tokens"), skip_special_tokens=skip_special))

    def check_ids(self, tokens: Iterable[int], param: str) -> list[int]:
        """Returns the ids as a list. One outside the vocabulary is an `InvalidRequest` about `param`."""
        tokens = list(tokens)
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequest(param, f"{param} holds token id {token}; ids run from 0 to {self.size - 1}")
        return tokens

    def _encode_chat(self, chat: Chat) -> list[int]:
        """Encodes a conversation so that only the template writes special tokens. One in a message stays text."""
        if not chat.messages:
            raise InvalidRequest("messages", "messages must hold at least one message")
        if not self._hf_tokenizer.chat_template:
            raise InvalidRequest("messages", "this model has no chat template; send a prompt to /v1/completions")
        if (chat.tools or any(message.tool_calls for message in chat.messages)) and not self._supports_tools:
            param = "tools" if chat.tools else "messages"
            raise InvalidRequest(param, "this model's chat template has no tool calls in the Hermes or Llama 3 format")
        marker = secrets.token_hex(12)
        return self._encode_escaped(self._render_escaped(chat, marker), marker)

    def _render_escaped(self, chat: Chat, marker: str) -> str:
        """Breaks up each special token in the messages with the marker, so those that remain are the template's."""

        def escape(text: str) -> str:
            return self._special_pattern.sub(lambda special: special[0][0] + marker + special[0][1:], text)

        return self._render(chat, escape)

    def _encode_escaped(self, text: str, marker: str) -> list[int]:
        if marker not in text:
            return _encode(self._tokenizer, text, "messages")
        tokens: list[int] = []
        for index, piece in enumerate(self._special_pattern.split(text)):  # Text and special tokens alternate.
            tokenizer = self._tokenizer if index % 2 else self._literal_tokenizer
            tokens += _encode(tokenizer, piece.replace(marker, ""), "messages")
        return tokens

    def _render(self, chat: Chat, clean: Callable[[str], str] = str) -> str:
        arguments = template_input(chat, clean)
        try:
            text = self._hf_tokenizer.apply_chat_template(**arguments, tokenize=False)
        except Exception as error:  # A template is a program. Some recurse without end on a nullable type.
            if any(len(message.tool_calls) > 1 for message in chat.messages):
                return self._render(one_call_each(chat), clean)
            raise InvalidRequest("messages", f"the model's chat template refuses these messages: {error}") from error
        return str(text)

    @cached_property
    def _supports_tools(self) -> bool:
        return supports_tools(self._render)

    @cached_property
    def _literal_tokenizer(self) -> Any:
        """A copy of the tokenizer that encodes the spelling of a special token as ordinary text."""
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _encode(tokenizer: Any, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(param, f"{param} is not valid Unicode: {error.reason}") from error
    # The batch call releases the GIL, so a long prompt does not hold up the step loop.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
