"""Structured output: constrains a reply to a schema with llguidance. Imported only when a request has one."""

import functools
import json
import re
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

import llguidance
import numpy as np
from numpy.typing import NDArray

from specfleet_api.generation import TOOL_NAME, FinishReason, InvalidRequest
from specfleet_api.reply_formats import hermes
from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_api.util.jsontext import read_json
from specfleet_engine.sampling import grammar_check
from specfleet_engine.sampling.marker_vocabulary import MarkerVocabulary
from specfleet_engine.sampling.reply_grammars import JSON_STYLE, json_rule, text_with_calls, thought_then
from specfleet_engine.sampling.schema_rewrite import Schema, rewrite_schema
from specfleet_engine.sampling.time_budget import UNLIMITED
from specfleet_engine.tokenizer.thought_filter import ThoughtFilter
from specfleet_engine.tokenizer.tokenizer import Tokenizer

_PLAIN = ReplyFormat()
_CACHED_VOCABULARIES = 4
_CACHED_SCHEMAS = 32
MAX_LEXER_STATES = 250_000
"""It bounds a lexer's memory. A string with a `maxLength` takes about 20 states for each of its tokens."""
_MASK_FUEL = 4_000_000
"""The lexer's work for one mask, about 0.1 s. The default, a twentieth of that, fails on nested counted repeats."""


@dataclass(frozen=True)
class _Matchers:
    """A grammar at its start, compiled twice, for the choices of one request to copy.

    All copies of a matcher share its lexer. That grows with use, and once it has run into one of llguidance's limits,
    all of them fail for good. So no lexer outlives its request, and draft tokens have one of their own.
    """

    output: llguidance.LLMatcher
    draft: llguidance.LLMatcher


class Grammar:
    """The state of one reply in its grammar. A path is a run of draft tokens beyond that state.

    The reply's own matcher does only what plain decoding would, and a second one follows the paths.
    """

    def __init__(self, matchers: _Matchers, vocab_size: int) -> None:
        self.budget = UNLIMITED
        """Pays for every mask. While it is exhausted, no draft path gets one."""
        self.thought_filter: ThoughtFilter | None = None
        """With one, the reply's thought is free, and the grammar begins after it."""
        self._matchers = matchers
        """Held so that the request's later choices find them."""
        self._matcher = matchers.output.deep_copy()
        self._draft_matcher = matchers.draft.deep_copy()
        self._vocab_size = vocab_size
        self._masks: dict[tuple[int, ...], NDArray[np.bool_] | None] = {}

    def push(self, token: int) -> FinishReason | None:
        """Advances by an output token, and returns STOP if that completes the grammar.

        Raises `InvalidRequest` if the grammar ran into a limit, so that the token was not held to it.
        """
        if self.thought_filter and self.thought_filter.push(token):
            return None
        allowed = self._mask_after(())
        if allowed is not None and not allowed[token]:  # only a token that was not sampled here can be forbidden
            raise InvalidRequest("generated", "generated does not meet the schema")
        self._masks = {}
        with self.budget.spend():
            self._draft_matcher.consume_token(token)
            if not self._matcher.consume_token(token):
                cause = _cause(self._matcher)
                raise InvalidRequest("schema", f"the schema is too complex to follow to its end; simplify it ({cause})")
        return FinishReason.STOP if self._matcher.is_stopped() else None

    def allowed(self, path: tuple[int, ...]) -> NDArray[np.bool_] | None:
        """Returns a [vocab_size] mask of the tokens that may follow the path.

        It is None if the path breaks the grammar, ends it, runs into a limit, or is a draft that cannot be afforded.
        """
        visible = self.thought_filter.visible(path) if self.thought_filter else path
        return np.ones(self._vocab_size, np.bool_) if visible is None else self._mask_after(visible)

    def _mask_after(self, path: tuple[int, ...]) -> NDArray[np.bool_] | None:
        if path not in self._masks:
            with self.budget.spend():
                self._masks[path] = self._draft_mask(path) if path else self._mask(self._matcher)
        return self._masks[path]

    def _draft_mask(self, path: tuple[int, ...]) -> NDArray[np.bool_] | None:
        if self.budget.exhausted:
            return None
        consumed = self._draft_matcher.try_consume_tokens(list(path))
        mask = self._mask(self._draft_matcher) if consumed == len(path) else None
        if consumed:
            self._draft_matcher.rollback(consumed)
        return mask

    def _mask(self, matcher: llguidance.LLMatcher) -> NDArray[np.bool_] | None:
        bits = None if matcher.is_stopped() else matcher.compute_bitmask()
        if bits is None or matcher.is_error():
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._vocab_size, bitorder="little").view(np.bool_)


class GrammarCompiler:
    """Compiles schemas for one tokenizer, and remembers the latest that were safe to. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, eos_token_ids: frozenset[int], max_lexer_states: int = MAX_LEXER_STATES
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._lock = threading.Lock()
        self._limits = llguidance.LLParserLimits(
            step_lexer_fuel=_MASK_FUEL, max_lexer_states=max_lexer_states, verbose_errors=False
        )
        self._in_use: WeakValueDictionary[Hashable, _Matchers] = WeakValueDictionary()
        self._translate_cached = functools.lru_cache(_CACHED_SCHEMAS)(
            lambda _scope_key, *arguments: self._translate(*arguments)
        )
        self._marker_tokenizer = functools.lru_cache(_CACHED_VOCABULARIES)(self._build_marker_tokenizer)

    def start(
        self,
        schema: str,
        reply_format: ReplyFormat = _PLAIN,
        *,
        syntax: str = "json",
        for_tool_calls: bool = False,
        scope_key: str = "",
        caller: str = "",
    ) -> Grammar:
        """Returns a new reply's grammar, for `Sampling.schema` or, with `for_tool_calls`, `Sampling.call_schemas`.

        A schema is reused only under the same `scope_key`, since the time saved shows that it was sent before.
        The replies of one `caller` share their matchers' memory.
        """
        grammar = self._translate_cached(scope_key, schema, syntax, reply_format, for_tool_calls)
        if for_tool_calls or reply_format.start != Start.ANSWER:
            tokenizer = self._marker_tokenizer(self._tokenizer.hidden_ids_in(reply_format))
        else:
            tokenizer = self._ll_tokenizer
        key = (scope_key, caller, grammar, reply_format)
        matchers = self._in_use.get(key)
        if matchers is None:
            matchers = _Matchers(self._compile(tokenizer, grammar), self._compile(tokenizer, grammar))
        with self._lock:
            if caller:
                matchers = self._in_use.setdefault(key, matchers)
            return Grammar(matchers, self._tokenizer.size)

    @functools.cached_property
    def _ll_tokenizer(self) -> llguidance.LLTokenizer:
        vocab_size = self._tokenizer.size
        eos_token_ids = sorted(token for token in self._eos_token_ids if token < vocab_size)
        slices = llguidance.LLTokenizer.json_slices()
        try:
            return llguidance.LLTokenizer(self._tokenizer.to_json(), vocab_size, eos_token_ids or None, slices)
        except ValueError as error:
            raise InvalidRequest("schema", f"this model's tokenizer cannot follow a schema: {error}") from error

    def _build_marker_tokenizer(self, hidden_ids: frozenset[int]) -> llguidance.LLTokenizer:
        plain = self._ll_tokenizer
        vocabulary = MarkerVocabulary(self._tokenizer, plain, special_ids=hidden_ids | self._eos_token_ids)
        wrapper = llguidance.TokenizerWrapper(vocabulary)
        return llguidance.LLTokenizer(wrapper, plain.vocab_size, plain.eos_tokens, llguidance.LLTokenizer.json_slices())

    def _translate(self, schema: str, syntax: str, reply_format: ReplyFormat, for_tool_calls: bool) -> str:
        """Returns the schema as a grammar of llguidance's that is safe to compile."""
        try:
            if for_tool_calls:
                grammar = self._calls_grammar(schema, reply_format)
            else:
                grammar = _answer_grammar(schema, syntax, reply_format)
        except InvalidRequest:
            raise
        except ValueError as error:
            raise InvalidRequest("schema", f"the schema cannot be used: {error!s:.300}") from error
        if not grammar_check.is_safe_to_compile(grammar):
            raise InvalidRequest(
                "schema", f"the schema is nested too deeply, or takes over {grammar_check.CPU_S} s to compile"
            )
        return grammar

    def _calls_grammar(self, call_schemas: str, reply_format: ReplyFormat) -> str:
        schemas = read_json(call_schemas, "schema")
        if not (isinstance(schemas, dict) and all(re.fullmatch(TOOL_NAME, name) for name in schemas)):
            raise InvalidRequest("schema", f"a tool's name must match {TOOL_NAME}")
        checked = {name: _checked(schema) for name, schema in schemas.items()}
        special_ids = sorted(self._tokenizer.hidden_ids_in(reply_format) - self._eos_token_ids)
        return llguidance.LLMatcher.grammar_from_lark(
            text_with_calls(checked, reply_format.calls or hermes.CALLS, special_ids)
        )

    def _compile(self, tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=self._limits)
        matcher.compute_bitmask()  # Some errors show only when the first mask is computed.
        if matcher.is_error():
            raise InvalidRequest("schema", f"the schema cannot be used: {_cause(matcher)}")
        return matcher


def _checked(schema: object) -> Schema:
    if not isinstance(schema, dict) or "x-guidance" in schema:
        raise InvalidRequest("schema", "the schema must be a JSON object, without x-guidance")
    return rewrite_schema(schema)


def _answer_grammar(schema: str, syntax: str, reply_format: ReplyFormat) -> str:
    if syntax == "json":
        parsed = _checked(read_json(schema, "schema"))
        if reply_format.start == Start.ANSWER:
            return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(parsed), JSON_STYLE)
        rule = json_rule(parsed)
    elif syntax == "regex":
        rule = f"/{llguidance.regex_to_lark(schema, 'dw')}/"
    else:
        rule = f"%lark {{\n{grammar_check.gbnf_as_lark(schema)}\n}}"
    lark = f"start: {rule}" if reply_format.start == Start.ANSWER else thought_then(rule, reply_format)
    return llguidance.LLMatcher.grammar_from_lark(lark)


def _cause(matcher: llguidance.LLMatcher) -> str:
    return " ".join(matcher.get_error().removesuffix("<non-verbose/>").split())[:300]
