"""Structured output: constrains a reply to a schema with llguidance. Imported only when a request has one."""

import functools
import json
import re
import threading
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import llguidance
import numpy as np

from specfleet_api.generation import TOOL_NAME, FinishReason, InvalidRequest, Overloaded
from specfleet_api.reply_formats import hermes
from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_api.util.jsontext import read_json
from specfleet_engine.sampling import grammar_check
from specfleet_engine.sampling.cpu_limit import CpuLimiter
from specfleet_engine.sampling.marker_vocabulary import MarkerVocabulary
from specfleet_engine.sampling.matcher import Mask, MaskLimit, Matcher
from specfleet_engine.sampling.reply_grammars import (
    JSON_STYLE,
    json_rule,
    text_with_calls,
    thought_then,
    thought_then_text,
)
from specfleet_engine.sampling.schema_rewrite import Schema, checked_regex, rewrite_schema
from specfleet_engine.sampling.time_budget import UNLIMITED, TimeBudget
from specfleet_engine.tokenizer.thought_filter import ThoughtFilter
from specfleet_engine.tokenizer.tokenizer import Tokenizer

_PLAIN = ReplyFormat()
_CACHED_VOCABULARIES = 4
_CACHED_SCHEMAS = 32
MAX_LEXER_STATES = 250_000
"""It bounds a lexer's memory. A string with a `maxLength` takes about 20 states for each of its tokens."""
_MASK_FUEL = 4_000_000
"""The lexer's work for one mask, about 0.1 s. The default, a twentieth of that, fails on nested counted repeats."""
GBNF_MASK_CPU_S = 0.1
"""The CPU time for one mask of a recursive GBNF grammar. A usual one takes a few milliseconds."""
_MAX_LINGERING_GRAMMARS = 4
"""A grammar is refused while a mask of its own runs on past that limit. While so many have one, all such are."""


class _Translation(NamedTuple):
    grammars: list[str]
    """One of llguidance's for each branch. They are safe to compile."""
    is_timed: bool = False
    """Whether its masks need a limit on their time."""


@dataclass(frozen=True)
class _Matchers:
    """A grammar at its start, compiled twice, for the choices of one request to copy.

    All copies of a matcher share its lexer. That grows with use, and once it has run into one of llguidance's limits,
    all of them fail for good. So no lexer outlives its request, and draft tokens have one of their own.
    """

    output: Matcher
    draft: Matcher


class _Branch:
    """The state of one reply in one of llguidance's grammars. A path is a run of draft tokens beyond that state.

    The reply's own matcher does only what plain decoding would, and a second one follows the paths.
    """

    def __init__(self, matchers: _Matchers) -> None:
        self._matchers = matchers
        """Held so that the request's later choices find them."""
        self._matcher = matchers.output.copy()
        self._draft_matcher = matchers.draft.copy()
        self._masks: dict[tuple[int, ...], Mask | None] = {}

    def push(self, token: int, budget: TimeBudget) -> bool:
        """Advances by an output token, and returns whether that completes the grammar."""
        allowed = self.mask_after((), budget)
        if allowed is not None and not allowed[token]:  # only a token that was not sampled here can be forbidden
            raise InvalidRequest("generated", "generated does not meet the schema")
        self._masks = {}
        with budget.spend():
            if not self._matcher.consume(token):
                cause = self._matcher.error
                raise InvalidRequest("schema", f"the schema is too complex to follow to its end; simplify it ({cause})")
            self._draft_matcher.consume(token)
        return self._matcher.is_complete

    def allows(self, token: int, budget: TimeBudget) -> bool:
        allowed = self.mask_after((), budget)
        return allowed is not None and bool(allowed[token])

    def mask_after(self, path: tuple[int, ...], budget: TimeBudget) -> Mask | None:
        if path not in self._masks:
            with budget.spend():
                self._masks[path] = self._draft_mask(path, budget) if path else self._matcher.mask(budget)
        return self._masks[path]

    def _draft_mask(self, path: tuple[int, ...], budget: TimeBudget) -> Mask | None:
        return None if budget.exhausted else self._draft_matcher.mask_after(path, budget)


class Grammar:
    """The state of one reply under its constraint. A path is a run of draft tokens beyond that state.

    It has one branch, or at first two: one that begins with a thought, and one that begins with the answer. The reply
    follows both for as long as its text may be the thought's opening tag.
    """

    def __init__(self, branches: list[_Branch], thought: ThoughtFilter, vocab_size: int, hides_thought: bool) -> None:
        """With `hides_thought`, the branch has no rule for a thought, and sees only what comes after one."""
        self.budget = UNLIMITED
        """Pays for every mask. While it is exhausted, no draft path gets one."""
        self._branches = branches
        self._thought = thought
        self._vocab_size = vocab_size
        self._hides_thought = hides_thought

    def push(self, token: int) -> FinishReason | None:
        """Advances by an output token, and returns STOP if that completes the grammar.

        Raises `InvalidRequest` if the grammar ran into a limit, so that the token was not held to it.
        """
        if self._hides_thought and self._thought.push(token):
            return None
        if len(self._branches) > 1:
            self._drop_branches(token)
        complete = [branch.push(token, self.budget) for branch in self._branches]
        return FinishReason.STOP if any(complete) else None

    def allowed(self, path: tuple[int, ...]) -> Mask | None:
        """Returns a [vocab_size] mask of the tokens that may follow the path.

        It is None if the path breaks the grammar, ends it, runs into a limit, or is a draft that cannot be afforded.
        No draft gets one while there are two branches.
        """
        if len(self._branches) > 1:
            return None if path else self._allowed_by_any()
        visible = self._thought.visible(path) if self._hides_thought else path
        if visible is None:
            return np.ones(self._vocab_size, np.bool_)
        return self._branches[0].mask_after(visible, self.budget)

    def _allowed_by_any(self) -> Mask | None:
        masks = [branch.mask_after((), self.budget) for branch in self._branches]
        known = [mask for mask in masks if mask is not None]
        return functools.reduce(np.logical_or, known) if known else None

    def _drop_branches(self, token: int) -> None:
        """Keeps those that allow the token. An opening tag begins a thought, even if the answer could begin with it."""
        opens_thought = self._thought.push(token)
        kept = [branch for branch in self._branches if branch.allows(token, self.budget)] or self._branches
        self._branches = kept[:1] if opens_thought else kept


class GrammarCompiler:
    """Compiles schemas for one tokenizer, and remembers the latest that were safe to. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, eos_token_ids: frozenset[int], max_lexer_states: int = MAX_LEXER_STATES
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = eos_token_ids
        self._lock = threading.Lock()
        self._limiter = CpuLimiter()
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
        grammars, is_timed = self._translate_cached(scope_key, schema, syntax, reply_format, for_tool_calls)
        limit = self._admit_timed((scope_key, schema)) if is_timed else None
        if for_tool_calls or reply_format.start != Start.ANSWER:
            tokenizer = self._marker_tokenizer(self._tokenizer.hidden_ids_in(reply_format))
        else:
            tokenizer = self._ll_tokenizer
        branches = []
        for grammar in grammars:
            key = (scope_key, caller, grammar, reply_format)
            matchers = self._in_use.get(key)
            if matchers is None:
                matchers = _Matchers(*(self._compile(tokenizer, grammar, limit) for _ in range(2)))
            with self._lock:
                if caller:
                    matchers = self._in_use.setdefault(key, matchers)
                branches.append(_Branch(matchers))
        thought = ThoughtFilter(self._tokenizer, reply_format)
        return Grammar(branches, thought, self._tokenizer.size, hides_thought=for_tool_calls)

    def _admit_timed(self, owner: Hashable) -> MaskLimit:
        """Returns the limit for a recursive grammar's masks. Raises `Overloaded` if it would add to work given up."""
        lingering = self._limiter.lingering_owners
        if owner in lingering:
            raise Overloaded("the engine is still busy with this grammar, which took too long; make it less ambiguous")
        if len(lingering) >= _MAX_LINGERING_GRAMMARS:
            raise Overloaded("the engine is still busy with GBNF grammars that took too long; try again later")
        return MaskLimit(self._limiter, GBNF_MASK_CPU_S, owner)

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

    def _translate(self, schema: str, syntax: str, reply_format: ReplyFormat, for_tool_calls: bool) -> _Translation:
        try:
            if for_tool_calls:
                return _Translation([_safe(self._calls_grammar(schema, reply_format))])
            if syntax == "json":
                return _Translation([_safe(_json_grammar(schema, reply_format))])
            if syntax == "regex":
                pattern = llguidance.regex_to_lark(checked_regex(schema), "dw")
                return _Translation(_text_grammars(f"/{pattern}/", reply_format))
            lark = grammar_check.gbnf_as_lark(schema)
            return _Translation(_text_grammars(f"%lark {{\n{lark}\n}}", reply_format), grammar_check.is_recursive(lark))
        except InvalidRequest:
            raise
        except ValueError as error:
            raise InvalidRequest("schema", f"the schema cannot be used: {error!s:.300}") from error

    def _calls_grammar(self, call_schemas: str, reply_format: ReplyFormat) -> str:
        schemas = read_json(call_schemas, "schema")
        if not (isinstance(schemas, dict) and all(re.fullmatch(TOOL_NAME, name) for name in schemas)):
            raise InvalidRequest("schema", f"a tool's name must match {TOOL_NAME}")
        checked = {name: _checked(schema) for name, schema in schemas.items()}
        special_ids = sorted(self._tokenizer.hidden_ids_in(reply_format) - self._eos_token_ids)
        return llguidance.LLMatcher.grammar_from_lark(
            text_with_calls(checked, reply_format.calls or hermes.CALLS, special_ids)
        )

    def _compile(self, tokenizer: llguidance.LLTokenizer, grammar: str, limit: MaskLimit | None) -> Matcher:
        own_limit = replace(limit) if limit else None  # Each lexer goes over it by itself.
        compiled = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=self._limits)
        matcher = Matcher(compiled, self._tokenizer.size, own_limit)
        matcher.mask(UNLIMITED)  # Some errors show only when the first mask is computed.
        if matcher.error:
            raise InvalidRequest("schema", f"the schema cannot be used: {matcher.error}")
        return matcher


def _checked(schema: object) -> Schema:
    if not isinstance(schema, dict) or "x-guidance" in schema:
        raise InvalidRequest("schema", "the schema must be a JSON object, without x-guidance")
    return rewrite_schema(schema)


def _json_grammar(schema: str, reply_format: ReplyFormat) -> str:
    parsed = _checked(read_json(schema, "schema"))
    if reply_format.start == Start.ANSWER:
        return llguidance.LLMatcher.grammar_from_json_schema(json.dumps(parsed), JSON_STYLE)
    return llguidance.LLMatcher.grammar_from_lark(thought_then(json_rule(parsed), reply_format))


def _text_grammars(rule: str, reply_format: ReplyFormat) -> list[str]:
    """Returns the branches for an answer that, unlike JSON, may begin with white space or as the thought's tag does.

    llguidance's lexer takes the longest match and never goes back, so one grammar could not offer both beginnings.
    """
    alone = _safe(llguidance.LLMatcher.grammar_from_lark(f"start: {rule}"))
    if reply_format.start == Start.ANSWER:
        return [alone]
    if reply_format.thought.answer_header:  # The header sets the answer apart.
        return [llguidance.LLMatcher.grammar_from_lark(thought_then(rule, reply_format))]
    lark = thought_then_text(rule, reply_format, whole_gap=_may_begin_with_newline(alone))
    after_thought = llguidance.LLMatcher.grammar_from_lark(lark)
    return [after_thought] if reply_format.start == Start.THOUGHT else [after_thought, alone]


def _may_begin_with_newline(grammar: str) -> bool:
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    bits = int.from_bytes(matcher.compute_bitmask(), "little")  # Unlike a check of one token, this releases the GIL.
    return bool(bits >> ord("\n") & 1)


def _safe(grammar: str) -> str:
    if not grammar_check.is_safe_to_compile(grammar):
        raise InvalidRequest(
            "schema", f"the schema is nested too deeply, or takes over {grammar_check.CPU_S} s to compile"
        )
    return grammar
