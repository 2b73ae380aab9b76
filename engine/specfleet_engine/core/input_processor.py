"""Turns a request into a sequence, or says what is wrong with it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from specfleet_api.generation import MAX_LOGPROBS, Chat, InvalidRequest, ModelInfo, Request, Sampling
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.sampling.defaults import read_defaults
from specfleet_engine.sampling.logits_processor import LogitsProcessor, needs_logits_processor
from specfleet_engine.sampling.logprobs import Logprobs
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer
from specfleet_engine.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from specfleet_engine.sampling.grammar import Grammars


class InputProcessor:
    """Any thread may use it."""

    def __init__(
        self, info: ModelInfo, tokenizer: Tokenizer, eos_token_ids: frozenset[int], prefix_caching: bool
    ) -> None:
        self._info, self._tokenizer, self._eos_token_ids, self._prefix_caching = (
            info,
            tokenizer,
            eos_token_ids,
            prefix_caching,
        )
        self._defaults = read_defaults(tokenizer.folder)

    def prepare(self, request: Request, table: PageTable) -> Sequence:
        if request.fingerprint not in ("", self._info.fingerprint):
            raise InvalidRequest("fingerprint", f"the fingerprint is another model's; this is {self._info.fingerprint}")
        if unset := request.sampling.unset:
            given = {name: value for name, value in self._defaults.items() if name in unset}
            request = replace(request, sampling=replace(request.sampling, unset=frozenset(), **given))
        sampling, prompt = request.sampling, self._encode(request)
        self._tokenizer.checked(sampling.stop_token_ids, "stop_token_ids")
        self._tokenizer.checked(dict(sampling.logit_bias), "logit_bias")
        text = IncrementalDetokenizer(self._tokenizer, prompt, sampling.stop)
        sequence = Sequence(request, prompt, text, table, self._info.max_model_len, self._eos_token_ids)
        sequence.logits_processor = (
            self._rules(sampling, prompt, sequence.eos_token_ids) if needs_logits_processor(sampling) else None
        )
        scored = prompt if sampling.prompt_logprobs and not request.generated else None
        if scored and len(scored) * (1 + (sampling.logprobs or 0)) > MAX_LOGPROBS:
            raise InvalidRequest("logprobs", f"the prompt would have over {MAX_LOGPROBS} logprobs; ask for fewer")
        sequence.logprobs = None if sampling.logprobs is None else Logprobs(self._tokenizer, sampling.logprobs, scored)
        table.salt = sequence.cache_salt if self._prefix_caching and not scored else None  # a cache holds no logits
        if sequence.extend(self._tokenizer.checked(request.generated, "generated")).finish_reason:
            raise InvalidRequest("generated", "generated already ends the request, so nothing is left to resume")
        return sequence

    def _encode(self, request: Request) -> list[int]:
        param, limit = "messages" if isinstance(request.prompt, Chat) else "prompt", self._info.max_model_len
        self._tokenizer.check_size(request.prompt, limit)
        prompt = self._tokenizer.encode(request.prompt) if request.prompt else []
        if not prompt:
            raise InvalidRequest(param, f"{param} is empty")
        if len(prompt) >= limit:
            raise InvalidRequest(param, f"{param} has {len(prompt)} tokens; with the output, at most {limit} fit")
        return prompt

    def _rules(self, sampling: Sampling, prompt: list[int], eos_token_ids: frozenset[int]) -> LogitsProcessor:
        given = sampling.schema or sampling.call_schemas
        grammar = self._grammars.start(given, of_calls=not sampling.schema) if given else None
        return LogitsProcessor(
            sampling, prompt, [end for end in eos_token_ids if 0 <= end < self._tokenizer.size], grammar
        )

    @cached_property
    def _grammars(self) -> Grammars:
        from specfleet_engine.sampling.grammar import Grammars  # an embedded engine may do without llguidance

        return Grammars(self._tokenizer, self._eos_token_ids)
