"""Turns a request into a sequence, or says what is wrong with it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from specfleet_api.cache_scope import CacheScope
from specfleet_api.generation import MAX_LOGPROBS, Chat, InvalidRequest, ModelInfo, Prompt, PromptTooLong, Request
from specfleet_engine.kv.pool import PageSalt, PageTable
from specfleet_engine.sampling.defaults import read_defaults
from specfleet_engine.sampling.logits_processor import LogitsProcessor, needs_logits_processor
from specfleet_engine.sampling.logprobs import Logprobs
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer
from specfleet_engine.tokenizer.thought_filter import ThoughtFilter
from specfleet_engine.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from specfleet_engine.sampling.grammar import Grammar, GrammarCompiler

_CACHED_PROMPTS = 16


class _EncodedPrompt(NamedTuple):
    """All that the choices of one prompt have in common. None of them may change it."""

    tokens: list[int]
    salt: PageSalt
    in_thought: bool


class InputProcessor:
    """Validates and tokenises requests, and builds their sequences. Any thread may use it.

    `max_logprobs` limits how many log probabilities a request may ask for over its prompt.
    """

    def __init__(
        self,
        info: ModelInfo,
        tokenizer: Tokenizer,
        eos_token_ids: frozenset[int],
        prefix_caching: bool,
        *,
        max_logprobs: int = MAX_LOGPROBS,
    ) -> None:
        self._info = info
        self._tokenizer = tokenizer
        # A model's configuration may name an id that no token has.
        self._eos_token_ids = frozenset(token for token in eos_token_ids if 0 <= token < tokenizer.size)
        self._prefix_caching = prefix_caching
        self._max_logprobs = max_logprobs
        self._defaults = read_defaults(tokenizer.folder)
        # `typed` tells a `BareText` from the equal string.
        self._encode_cached = lru_cache(_CACHED_PROMPTS, typed=True)(
            lambda _caller, prompt, scope: self._encode(prompt, scope)
        )

    def prepare(self, request: Request, table: PageTable) -> Sequence:
        """Returns the request's sequence, which will keep its KV in the empty `table`. Raises `InvalidRequest`."""
        if request.fingerprint not in ("", self._info.fingerprint):
            raise InvalidRequest("fingerprint", f"the fingerprint is another model's; this is {self._info.fingerprint}")
        request = self._with_model_defaults(request)
        sampling = request.sampling
        encoded = self._encode_once(request)
        prompt = encoded.tokens
        # A schema holds from the first token on, so the reply has no thought, whatever the prompt has opened.
        in_thought = encoded.in_thought and not sampling.schema
        self._check_thinking(request, in_thought)
        self._tokenizer.check_ids(sampling.stop_token_ids, "stop_token_ids")
        self._tokenizer.check_ids(dict(sampling.logit_bias), "logit_bias")

        detokenizer = IncrementalDetokenizer(self._tokenizer, prompt, sampling.stop)
        sequence = Sequence(request, prompt, detokenizer, table, self._info.max_model_len, self._eos_token_ids)
        sequence.in_thought = in_thought
        if needs_logits_processor(sampling):
            grammar = self._start_grammar(sequence, request.caller)
            sequence.logits_processor = LogitsProcessor(sampling, prompt, list(sequence.eos_token_ids), grammar)
        # A request that is being resumed has had its prompt's log probabilities already.
        scores_prompt = sampling.prompt_logprobs and not request.generated
        if scores_prompt and len(prompt) * (1 + (sampling.logprobs or 0)) > self._max_logprobs:
            raise InvalidRequest("logprobs", f"the prompt would have over {self._max_logprobs} logprobs; ask for fewer")
        if sampling.logprobs is not None:
            sequence.logprobs = Logprobs(self._tokenizer, sampling.logprobs, prompt if scores_prompt else None)
        # Cached pages hold no logits, so a prompt that is scored bypasses the prefix cache.
        table.salt = encoded.salt if self._prefix_caching and not scores_prompt else None

        sequence.extend(self._tokenizer.check_ids(request.generated, "generated"))
        if sequence.take_chunk().finish_reason:  # the client has had that chunk
            raise InvalidRequest("generated", "generated already ends the request, so nothing is left to resume")
        return sequence

    def _with_model_defaults(self, request: Request) -> Request:
        """Gives the sampling parameters that the request left unset their values from generation_config.json."""
        unset = request.sampling.unset
        if not unset:
            return request
        defaults = {name: value for name, value in self._defaults.items() if name in unset}
        return replace(request, sampling=replace(request.sampling, unset=frozenset(), **defaults))

    def _encode_once(self, request: Request) -> _EncodedPrompt:
        """Encodes a prompt once for all of a caller's choices.

        The scope is part of the key, or a client that names another's caller could time what that one has sent.
        """
        scope = CacheScope.of(request)
        if not request.caller:
            return self._encode(request.prompt, scope)
        return self._encode_cached(request.caller, request.prompt, scope)

    def _encode(self, prompt: Prompt, scope: CacheScope) -> _EncodedPrompt:
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        limit = self._info.max_model_len
        self._tokenizer.check_size(prompt, limit)
        tokens = self._tokenizer.encode(prompt) if prompt else []
        if not tokens:
            raise InvalidRequest(param, f"{param} is empty")
        if len(tokens) >= limit:
            raise PromptTooLong.of(param, limit, len(tokens))
        if not scope.end_user:
            shared_tokens = len(tokens)
        elif isinstance(prompt, Chat):
            shared_tokens = self._tokenizer.count_shared_tokens(prompt, tokens)
        else:
            shared_tokens = 0
        salt = PageSalt(scope.private_key("kv"), scope.shared_key("kv"), shared_tokens)
        return _EncodedPrompt(tokens, salt, self._tokenizer.ends_in_thought(tokens))

    def _check_thinking(self, request: Request, in_thought: bool) -> None:
        """Refuses a request for no thinking if the model would think all the same."""
        wants_none = isinstance(request.prompt, Chat) and request.prompt.thinking is False
        if wants_none and not request.sampling.schema and (in_thought or self._tokenizer.thinking.always):
            raise InvalidRequest(
                "reasoning_effort", "this model's chat template cannot turn thinking off; leave reasoning_effort out"
            )

    def _start_grammar(self, sequence: Sequence, caller: str) -> Grammar | None:
        sampling = sequence.sampling
        scope = sequence.scope
        if sampling.schema:
            return self._grammar_compiler.start(sampling.schema, scope_key=scope.private_key("schema"), caller=caller)
        if not sampling.call_schemas:
            return None
        grammar = self._grammar_compiler.start(
            sampling.call_schemas, for_tool_calls=True, scope_key=scope.shared_key("schema"), caller=caller
        )
        grammar.thought_filter = ThoughtFilter(self._tokenizer, sequence.in_thought)
        return grammar

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        from specfleet_engine.sampling.grammar import GrammarCompiler  # Only a request with a schema needs llguidance.

        return GrammarCompiler(self._tokenizer, self._eos_token_ids)
