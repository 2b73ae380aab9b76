"""A model's tokenizer and chat template."""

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
from specfleet_api.reply_formats import hermes
from specfleet_api.reply_formats.base import CallFormat
from specfleet_api.reply_formats.registry import ReplyFormat
from specfleet_api.settings import StartupError
from specfleet_engine.tokenizer.chat_template import COMMON_ROLES, TemplateInput, template_input
from specfleet_engine.tokenizer.control_tokens import ControlTokens, LiteralTokenizer, new_marker
from specfleet_engine.tokenizer.loader import load_tokenizer, text_only
from specfleet_engine.tokenizer.thinking import Thinking, probe_thinking, with_thought_part
from specfleet_engine.tokenizer.tool_support import ToolSupport, probe_tools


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
            self._tokenizer = text_only(self._hf_tokenizer.backend_tokenizer)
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
        self._added_id_of = {token.content: index for index, token in added.items()}
        self._hidden_ids_by_markers: dict[tuple[str, ...], frozenset[int]] = {}
        self._token_bytes: dict[int, bytes] = {}
        self._whole_texts: dict[int, str] = {}
        decoder = json.loads(self._tokenizer.decoder.__getstate__()) if self._tokenizer.decoder else {"type": None}
        self._is_piecewise = [step["type"] for step in decoder.get("decoders", [decoder])] in _PIECEWISE_DECODERS
        self._is_byte_level = "ByteLevel" in str(self._tokenizer.decoder)
        special_ids = {token.content: index for index, token in added.items() if token.special}
        specials = list(special_ids)
        self.hidden_ids = frozenset(special_ids[text] for text in specials if text not in hermes.THOUGHT.markers)
        """The special tokens, which a reply's text leaves out. `<think>` and `</think>` stay in any reply."""
        if len(self.vocabulary) <= len(specials):
            raise StartupError(f"the tokenizer.json or tokenizer.model in {folder} has no ordinary tokens")
        self._controls = ControlTokens(added, str(self._hf_tokenizer.chat_template))

    @cached_property
    def digest(self) -> str:
        """A hash of the vocabulary, by which an engine checks that a draft worker has the same tokens."""
        return hashlib.sha256(repr(sorted(self.vocabulary.items())).encode()).hexdigest()

    def to_json(self) -> str:
        """Returns the tokenizer in the format of tokenizer.json."""
        return str(self._tokenizer.to_str())

    def describe(self) -> str:
        """Returns a JSON object with some of the fields of tokenizer_config.json, as transformers has read them."""
        tokenizer = self._hf_tokenizer
        fields = {name: getattr(tokenizer, name) for name in ("model_max_length", "chat_template")}
        return json.dumps({"tokenizer_class": type(tokenizer).__name__} | tokenizer.special_tokens_map | fields)

    def token_names(self, tokens: Iterable[int]) -> list[str]:
        """Returns each token's entry in the vocabulary."""
        return [self.vocabulary.get(token, "") for token in self.check_ids(tokens, "tokens")]

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for, which may be only a part of a character."""
        if token not in self._token_bytes:
            self._token_bytes[token] = self.spell(token)
        return self._token_bytes[token]

    def spell(self, token: int) -> bytes:
        """Like `token_bytes`, but it keeps nothing."""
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
        marker = new_marker()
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

    def reply_format(self, prompt: Prompt, tokens: list[int]) -> ReplyFormat:
        """Returns how the model will mark its thought and its calls after a prompt, whose ids are `tokens`."""
        thinking = self.thinking
        tail = self.decode(tokens[-len(thinking.opening.encode()) - _TRAILING_SPACE_TOKENS :])
        start = thinking.start_after(tail)
        if not isinstance(prompt, Chat):
            return ReplyFormat(thinking.format, start)
        if prompt.continue_final_message:
            start = thinking.start_inside(prompt.messages[-1].content)
        return ReplyFormat(thinking.format, start, self.call_format if prompt.tools else None)

    @cached_property
    def thinking(self) -> Thinking:
        return probe_thinking(str(self._hf_tokenizer.chat_template), self._apply_template)

    @property
    def call_format(self) -> CallFormat | None:
        """How the model writes tool calls, or None if its template has none in a known format."""
        return self._tool_support.format if self._tool_support else None

    def added_ids(self, texts: Iterable[str]) -> frozenset[int]:
        """Returns the ids of those of the texts that are added tokens, as markers are."""
        return frozenset(self._added_id_of[text] for text in texts if text in self._added_id_of)

    def hidden_ids_in(self, reply_format: ReplyFormat) -> frozenset[int]:
        """Returns the special tokens that a reply's text leaves out. Its format's markers stay, for a parser."""
        if reply_format.markers not in self._hidden_ids_by_markers:
            self._hidden_ids_by_markers[reply_format.markers] = self.hidden_ids - self.added_ids(reply_format.markers)
        return self._hidden_ids_by_markers[reply_format.markers]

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
        """Encodes a conversation so that only the template writes control tokens. One in a message stays text."""
        if not chat.messages:
            raise InvalidRequest("messages", "messages must hold at least one message")
        if not self._hf_tokenizer.chat_template:
            raise InvalidRequest("messages", "this model has no chat template; send a prompt to /v1/completions")
        if _uses_tools(chat) and not self._tool_support:
            param = "tools" if chat.tools else "messages"
            raise InvalidRequest(param, "this model's chat template has no tool calls in a format that is known here")
        marker = new_marker()
        self._check_roles(chat, marker)
        tokens = self._encode_escaped(self._render_escaped(chat, marker), marker)
        return self._with_special_tokens(tokens) if chat.add_special_tokens else tokens

    def _check_roles(self, chat: Chat, marker: str) -> None:
        """Refuses a role of the client's own if the template would drop its messages, as many do."""
        stand_ins = {each.role: f"<{secrets.token_hex(12)}>" for each in chat.messages if each.role not in COMMON_ROLES}
        if not stand_ins:
            return
        messages = tuple(replace(each, content=stand_ins.get(each.role, each.content)) for each in chat.messages)
        text = self._render_escaped(replace(chat, messages=messages), marker).replace(marker, "")
        shown = set(re.findall("<[0-9a-f]{24}>", text))
        for role, stand_in in stand_ins.items():
            if stand_in not in shown:
                raise InvalidRequest("messages", f"the model's chat template drops messages of the role {role!r:.80}")

    def _with_special_tokens(self, tokens: list[int]) -> list[int]:
        """Adds what the tokenizer puts before and after any text."""
        probe = self._tokenizer.encode("a")
        is_added = probe.special_tokens_mask
        before = is_added.index(0)
        after = is_added[::-1].index(0)
        return [*probe.ids[:before], *tokens, *probe.ids[len(is_added) - after :]]

    def _render_escaped(self, chat: Chat, marker: str) -> str:
        """Renders the chat with the marker in its text, so the control tokens in the result are the template's."""
        try:
            return self._render(*self._controls.escape(chat, marker))
        except InvalidRequest as error:  # A template may quote a message.
            raise InvalidRequest(error.param, str(error).replace(marker, "")) from error

    def _encode_escaped(self, text: str, marker: str) -> list[int]:
        tokens = _encode(self._tokenizer, text.replace(marker, ""), "messages")
        if not self._controls.has_strays(tokens, text):
            return tokens
        literal = self._literal_tokenizer
        tokens = _encode(literal.backend, literal.with_aliases(text).replace(marker, ""), "messages")
        return [literal.original_ids.get(token, token) for token in tokens]

    def _render(self, chat: Chat, clean: Callable[[str], str]) -> str:
        support = self._tool_support if _uses_tools(chat) else None
        arguments = support.template_input(chat, clean) if support else template_input(chat, clean)
        if self.thinking.as_content_part:
            arguments["conversation"] = list(map(with_thought_part, arguments["conversation"]))
        return self._apply_template(arguments)

    def _apply_template(self, arguments: TemplateInput) -> str:
        try:
            return str(self._hf_tokenizer.apply_chat_template(**arguments, tokenize=False))
        except Exception as error:  # A template is a program. Some recurse without end on a nullable type.
            raise InvalidRequest("messages", f"the model's chat template refuses these messages: {error}") from error

    @cached_property
    def _tool_support(self) -> ToolSupport | None:
        return probe_tools(str(self._hf_tokenizer.chat_template), self._apply_template)

    @cached_property
    def _literal_tokenizer(self) -> LiteralTokenizer:
        return LiteralTokenizer(self._tokenizer, self._controls)


def _uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(message.tool_calls for message in chat.messages)


def _encode(tokenizer: Any, text: str, param: str, add_special_tokens: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(param, f"{param} is not valid Unicode: {error.reason}") from error
    # The batch call releases the GIL, so a long prompt does not hold up the step loop.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
