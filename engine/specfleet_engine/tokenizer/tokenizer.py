"""A model's tokenizer and chat template."""

import copy
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from specfleet_api.generation import BareText, Chat, InvalidRequest, Prompt
from specfleet_api.settings import StartupError
from specfleet_engine.tokenizer.chat_template import knows_tools, one_call_each, template_input
from specfleet_engine.tokenizer.loader import load_tokenizer

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))}
"""A byte-level vocabulary writes each byte as one of these characters."""


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self._wrapper = load_tokenizer(folder)
            self._tokenizer = self._wrapper.backend_tokenizer
        except StartupError:
            raise
        except Exception as error:  # the tokenizers library raises plain Exception
            raise StartupError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary: dict[int, str] = {index: token for token, index in self._tokenizer.get_vocab().items()}
        self.size = max(self.vocabulary, default=-1) + 1
        self.longest_token = max(map(len, self.vocabulary.values()), default=0)
        self.end_token: int | None = self._wrapper.eos_token_id
        added = self._tokenizer.get_added_tokens_decoder()
        self._added, self._byte_level = frozenset(added), "ByteLevel" in str(self._tokenizer.decoder)
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        specials = [added[index].content for index in self.special_ids]
        if len(self.vocabulary) <= len(specials):
            raise StartupError(f"the tokenizer.json or tokenizer.model in {folder} has no ordinary tokens")
        self._specials = re.compile(f"({'|'.join(map(re.escape, sorted(specials, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.vocabulary.items())).encode()).hexdigest()

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def token_bytes(self, token: int) -> bytes:
        text = self.vocabulary.get(token, "")
        if token in self._added:
            return text.encode()
        if self._byte_level and _BYTES.keys() >= set(text):
            return bytes(map(_BYTES.__getitem__, text))
        byte = re.fullmatch(r"<0x([0-9A-F]{2})>", text)
        return bytes.fromhex(byte[1]) if byte else text.replace("\u2581", " ").encode()

    def check_size(self, prompt: Prompt, limit_tokens: int) -> None:
        """Refuses what cannot fit, without the time and memory that tokenising it would take."""
        if isinstance(prompt, Chat):
            param, size = "messages", sum(map(len, prompt.texts())) + self.longest_token * len(prompt.messages)
        else:
            param, size = "prompt", len(prompt)
        if size > limit_tokens * self.longest_token:
            raise InvalidRequest(param, f"{param} has too many tokens; with the output, at most {limit_tokens} fit")

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, tuple):
            return self.checked(prompt, "prompt")
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt)
        return _encode(self._tokenizer, prompt, "prompt", add_special_tokens=not isinstance(prompt, BareText))

    def decode(self, tokens: Iterable[int], *, skip_special: bool = False) -> str:
        return str(self._tokenizer.decode(self.checked(tokens, "tokens"), skip_special_tokens=skip_special))

    def checked(self, tokens: Iterable[int], param: str) -> list[int]:
        tokens = list(tokens)
        for token in tokens:
            if not 0 <= token < self.size:
                raise InvalidRequest(param, f"{param} holds token id {token}; ids run from 0 to {self.size - 1}")
        return tokens

    def _encode_chat(self, chat: Chat) -> list[int]:
        """Only the template writes control tokens. One that is spelt out in a message stays text."""
        if not chat.messages:
            raise InvalidRequest("messages", "messages must hold at least one message")
        if not self._wrapper.chat_template:
            raise InvalidRequest("messages", "this model has no chat template; send a prompt to /v1/completions")
        if (chat.tools or any(message.tool_calls for message in chat.messages)) and not self._knows_tools:
            param = "tools" if chat.tools else "messages"
            raise InvalidRequest(param, "this model's chat template has no tool calls in the Hermes or Llama 3 format")
        mark = secrets.token_hex(12)

        def defuse(text: str) -> str:
            return self._specials.sub(lambda special: special[0][0] + mark + special[0][1:], text)

        text = self._render(chat, defuse)
        if mark not in text:
            return _encode(self._tokenizer, text, "messages")
        tokens: list[int] = []
        for index, piece in enumerate(self._specials.split(text)):  # text, control token, text, ...
            tokens += _encode(self._tokenizer if index % 2 else self._literal, piece.replace(mark, ""), "messages")
        return tokens

    def _render(self, chat: Chat, clean: Callable[[str], str] = str) -> str:
        messages, tools = template_input(chat, clean)
        try:
            return str(self._wrapper.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template is a program, and some recurse without end on a nullable type
            if any(len(message.tool_calls) > 1 for message in chat.messages):
                return self._render(one_call_each(chat), clean)
            raise InvalidRequest("messages", f"the model's chat template refuses these messages: {error}") from error

    @cached_property
    def _knows_tools(self) -> bool:
        return knows_tools(self._render)

    @cached_property
    def _literal(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True
        return tokenizer


def _encode(tokenizer: Any, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(param, f"{param} is not valid Unicode: {error.reason}") from error
    # The batch call lets go of the GIL, so a long prompt does not hold up the step loop.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
