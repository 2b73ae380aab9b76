"""Holds a reply to a JSON schema, through llguidance. It is imported only when a request has one."""

import functools
import json
import re
import threading
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from specfleet_api.generation import TOOL_NAME, FinishReason, InvalidRequest
from specfleet_api.util.jsontext import read_json
from specfleet_engine.sampling import grammar_check
from specfleet_engine.tokenizer.tokenizer import Tokenizer

_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With one layout, all punctuation is forced, and no reply can run on in white space."""
_SCHEMAS_KEPT = 32


class Grammar:
    """One reply's place in its grammar. A path is the tokens that were drafted beyond it.

    A matcher that runs into one of llguidance's limits is spoilt for good. So the reply's own does just what plain
    decoding would, and a copy explores the paths.
    """

    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size
        self._masks: dict[tuple[int, ...], NDArray[np.bool_] | None] = {(): self._mask(matcher)}

    def push(self, token: int) -> FinishReason | None:
        """At a limit, the reply is cut short."""
        matcher = self._matcher
        if "_scout" in vars(self):
            self._scout.consume_token(token)
        if matcher.consume_token(token) and matcher.is_stopped():
            return FinishReason.STOP
        self._masks = {(): self._mask(matcher)}
        return FinishReason.LENGTH if self._masks[()] is None else None

    def allowed(self, path: tuple[int, ...]) -> NDArray[np.bool_] | None:
        """Whether each token may come next. None if the path breaks the grammar, ends it, or cannot be followed."""
        if path not in self._masks:
            taken = self._scout.try_consume_tokens(list(path))
            self._masks[path] = self._mask(self._scout) if taken == len(path) else None
            if taken:
                self._scout.rollback(taken)
        return self._masks[path]

    @functools.cached_property
    def _scout(self) -> llguidance.LLMatcher:
        return self._matcher.deep_copy()

    def _mask(self, matcher: llguidance.LLMatcher) -> NDArray[np.bool_] | None:
        bits = None if matcher.is_stopped() else matcher.compute_bitmask()
        if bits is None or matcher.is_error():
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._size, bitorder="little").view(np.bool_)


class Grammars:
    """Compiles schemas for one model. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._eos_token_ids, self._lock = tokenizer, eos_token_ids, threading.Lock()
        self._compile = functools.lru_cache(_SCHEMAS_KEPT)(self._compile_anew)

    def start(self, schema: str, of_calls: bool = False) -> Grammar:
        """Takes `Sampling.schema`, or `Sampling.call_schemas`."""
        matcher = self._compile(schema, of_calls)
        with self._lock:
            own = matcher.deep_copy()
        return Grammar(own, self._tokenizer.size)

    @functools.cached_property
    def _ll_tokenizer(self) -> llguidance.LLTokenizer:
        eos_token_ids, slices = (
            sorted(end for end in self._eos_token_ids if end < self._tokenizer.size),
            llguidance.LLTokenizer.json_slices(),
        )
        try:
            return llguidance.LLTokenizer(
                self._tokenizer.to_json(), self._tokenizer.size, eos_token_ids or None, slices
            )
        except ValueError as error:
            raise InvalidRequest("schema", f"this model's tokenizer cannot follow a schema: {error}") from error

    def _around_calls(self, schemas: dict[str, Any]) -> str:
        """Any text and any token. After the head of a call, in either format, come arguments that meet the schema."""
        ll_tokenizer = self._ll_tokenizer
        marks = [token for token in range(self._tokenizer.size) if ll_tokenizer.is_special_token(token)]
        marks = [token for token in marks if token not in self._eos_token_ids]
        options, rules = ["TEXT", *([f"<[{','.join(map(str, marks))}]>"] if marks else [])], ["TEXT: /(?s:.+)/"]
        for place, (name, schema) in enumerate(schemas.items()):
            head = r"\s*".join(['"name"', ":", f'"{re.escape(name)}"', ",", '"(arguments|parameters)"', ":"])
            options.append(f'head{place} " "? arguments{place}')
            rules.append(f"head{place}[lazy]: /(?s:.*){head}/")
            rules.append(f"arguments{place}: %json {json.dumps(schema | {'x-guidance': _LAYOUT})}")
        return llguidance.LLMatcher.grammar_from_lark("\n".join([f"start: ({' | '.join(options)})*", *rules]))

    def _compile_anew(self, schema: str, of_calls: bool) -> llguidance.LLMatcher:
        parsed = read_json(schema, "schema")
        for each in parsed.values() if of_calls and isinstance(parsed, dict) else [parsed]:
            if not isinstance(each, dict) or "x-guidance" in each:
                raise InvalidRequest("schema", "the schema must be a JSON object, without x-guidance")
        if of_calls and not all(re.fullmatch(TOOL_NAME, name) for name in parsed):
            raise InvalidRequest("schema", f"a tool's name must match {TOOL_NAME}")
        try:
            from_schema = llguidance.LLMatcher.grammar_from_json_schema
            grammar = self._around_calls(parsed) if of_calls else from_schema(schema, _LAYOUT)
        except ValueError as error:
            raise InvalidRequest("schema", f"the schema cannot be used: {error!s:.300}") from error
        if not grammar_check.survives(grammar):
            raise InvalidRequest(
                "schema", f"the schema is nested too deeply, or takes over {grammar_check.CPU_S} s to compile"
            )
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._ll_tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InvalidRequest("schema", f"the schema cannot be used: {' '.join(matcher.get_error().split()):.300}")
        return matcher
