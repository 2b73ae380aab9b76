"""Turns a request into a sequence, or says what is wrong with it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from specfleet_api.cache_scope import CacheScope
from specfleet_api.generation import MAX_LOGPROBS, Chat, InvalidRequest, ModelInfo, Prompt, PromptTooLong, Request
from specfleet_api.reply_formats.registry import ReplyFormat, Start
from specfleet_engine.kv.pool import PageSalt, PageTable
from specfleet_engine.sampling.defaults import read_defaults
from specfleet_engine.sampling.logits_processor import LogitsProcessor, needs_logits_processor
from specfleet_engine.sampling.logprobs import Logprobs
from specfleet_engine.sampling.thought_budget import ThoughtBudget
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.tokenizer.chat_template import turns_thinking_off
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer
from specfleet_engine.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from specfleet_engine.sampling.grammar import Grammar, GrammarCompiler

_CACHED_PROMPTS = 16


class _EncodedPrompt(NamedTuple):
    """All that the choices of one prompt have in common. None of them may change it."""

    tokens: list[int]
    salt: PageSalt
    reply_format: ReplyFormat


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
        encoded = self._encode_once(request)
        prompt = encoded.tokens
        reply_format = self._reply_format(request, encoded.reply_format)
        request = self._resolve(request, reply_format)
        sampling = request.sampling
        self._tokenizer.check_ids(sampling.stop_token_ids, "stop_token_ids")
        self._tokenizer.check_ids(dict(sampling.logit_bias), "logit_bias")

        # The reply to a plain prompt is plain text, unless the request names a format.
        marked = reply_format if sampling.reply_format else None
        detokenizer = IncrementalDetokenizer(self._tokenizer, prompt, sampling.stop, marked)
        end_tokens = self._eos_token_ids | self._tokenizer.added_ids(marked.end_tokens if marked else ())
        sequence = Sequence(request, prompt, detokenizer, table, self._info.max_model_len, end_tokens)
        sequence.in_thought = reply_format.start == Start.THOUGHT
        if needs_logits_processor(sampling):
            grammar = self._start_grammar(sequence, reply_format, request.caller)
            sequence.logits_processor = LogitsProcessor(sampling, prompt, list(sequence.eos_token_ids), grammar)
            if sampling.thinking_token_budget is not None:
                budget = ThoughtBudget(self._tokenizer, reply_format, sampling.thinking_token_budget)
                sequence.logits_processor.thought_budget = budget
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

    def _resolve(self, request: Request, reply_format: ReplyFormat) -> Request:
        """Fills in a chat's format, and the parameters that the request left to generation_config.json."""
        filled: dict[str, Any] = {name: self._defaults[name] for name in request.sampling.unset & self._defaults.keys()}
        if isinstance(request.prompt, Chat):
            filled["reply_format"] = str(reply_format)
        if not (filled or request.sampling.unset):
            return request
        return replace(request, sampling=replace(request.sampling, unset=frozenset(), **filled))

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
        return _EncodedPrompt(tokens, salt, self._tokenizer.reply_format(prompt, tokens))

    def _reply_format(self, request: Request, by_prompt: ReplyFormat) -> ReplyFormat:
        """Returns the reply's format. Refuses a request for no thinking if the model would think all the same."""
        prompt = request.prompt
        sampling = request.sampling
        if sampling.reply_format:
            return ReplyFormat.parse(sampling.reply_format)
        without_thought = replace(by_prompt, start=Start.ANSWER)
        if not isinstance(prompt, Chat):
            return without_thought if sampling.schema else by_prompt
        if not turns_thinking_off(prompt):
            return by_prompt
        # A schema that holds from the first token leaves no room for a thought.
        is_prevented = sampling.schema and not by_prompt.thought.answer_header
        if not is_prevented and (by_prompt.start == Start.THOUGHT or self._tokenizer.thinking.always):
            raise InvalidRequest(
                "reasoning_effort", "this model's chat template cannot turn thinking off; leave reasoning_effort out"
            )
        return without_thought

    def _start_grammar(self, sequence: Sequence, reply_format: ReplyFormat, caller: str) -> Grammar | None:
        sampling = sequence.sampling
        scope = sequence.scope
        if sampling.schema:
            return self._grammar_compiler.start(
                sampling.schema,
                reply_format,
                syntax=sampling.schema_syntax,
                scope_key=scope.private_key("schema"),
                caller=caller,
            )
        if not sampling.call_schemas:
            return None
        return self._grammar_compiler.start(
            sampling.call_schemas,
            reply_format,
            for_tool_calls=True,
            scope_key=scope.shared_key("schema"),
            caller=caller,
        )

    @cached_property
    def _grammar_compiler(self) -> GrammarCompiler:
        from specfleet_engine.sampling.grammar import GrammarCompiler  # Only a request with a schema needs llguidance.

        return GrammarCompiler(self._tokenizer, self._eos_token_ids)
