"""One request's state inside the engine."""

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING

from specfleet_api.cache_scope import CacheScope
from specfleet_api.generation import Chunk, FinishReason, Request, Resolved
from specfleet_engine.kernels.forward_batch import GREEDY, SamplingMetadata
from specfleet_engine.kernels.sampling import noise_key
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.sampling.logits_processor import LogitsProcessor
from specfleet_engine.sampling.logprobs import Logprobs
from specfleet_engine.sampling.top_tokens import TopTokens
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer

if TYPE_CHECKING:  # That module needs llguidance, which an engine may do without.
    from specfleet_engine.sampling.grammar import Grammar

_GREEDY_BELOW_TEMPERATURE = 1e-5


class Sequence:
    """A request's tokens so far, its pages of the target's KV cache, and how it samples and stops."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        detokenizer: IncrementalDetokenizer,
        kv: PageTable,
        max_len: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.priority = request.priority
        """Lower goes first."""
        self.caller = request.caller or request.id
        """Sequences with the same one share one turn of the scheduler."""
        self.scope = CacheScope.of(request)
        self.tokens = list(prompt)
        """The known tokens: the prompt, then the output. While decoding, all but the last have been computed."""
        self.prompt_tokens = len(prompt)
        self.in_thought = False
        """Whether the output begins inside a thought that the prompt has opened."""
        self.kv = kv
        self.cached_tokens = 0
        """How many of the prompt's tokens came from the prefix cache."""
        self.finish_reason: FinishReason | None = None
        self.started_at: float | None = None
        """When it was first admitted, on the monotonic clock."""
        self.greedy = self.sampling.temperature < _GREEDY_BELOW_TEMPERATURE
        self.drafted = 0
        """How many draft tokens have been verified for it."""
        self.accepted = 0
        """How many of those were accepted."""
        self.lag_tokens = 0.0
        """How far the batch's speculation has put it behind plain decoding. It is negative if it is ahead."""
        self.may_speculate = True
        self.seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
        self.eos_token_ids = frozenset(self.sampling.stop_token_ids)
        if not self.sampling.ignore_eos:
            self.eos_token_ids |= eos_token_ids
        self.logits_processor: LogitsProcessor | None = None
        self.logprobs: Logprobs | None = None
        self.top_tokens: TopTokens | None = None
        self.detokenizer = detokenizer
        self._max_len = min(max_len, len(prompt) + (self.sampling.max_tokens or max_len))

    @property
    def grammar(self) -> "Grammar | None":
        return self.logits_processor.grammar if self.logits_processor else None

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def pending(self) -> int:
        """How many known tokens the target has yet to compute."""
        return len(self.tokens) - self.kv.num_computed_tokens

    @property
    def slots(self) -> int:
        """How many KV slots its known tokens need. Evicted tokens need none."""
        return len(self.tokens) - self.kv.dropped

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.output_tokens > 0

    @property
    def speculates(self) -> bool:
        return self.decoding and self.may_speculate

    @property
    def max_depth(self) -> int:
        """The deepest draft that does not run past the last token that this request may have."""
        return self._max_len - len(self.tokens) - 1

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        """How to sample the token after the one at `position`. The target and the draft get the same noise."""
        if self.greedy:
            return GREEDY
        key = noise_key(self.seed, position + 1 - self.prompt_tokens, self.sampling.choice)
        return SamplingMetadata(self.sampling.temperature, self.sampling.top_p, self.sampling.top_k, key)

    def extend(self, tokens: list[int], nodes: list[int] | None = None) -> Chunk:
        """Appends tokens up to the first that finishes the request. They were sampled at these `nodes` of a tree."""
        before = len(self.tokens)
        for token in tokens:
            self.finish_reason = self._append(token)
            if self.finish_reason:
                break
        added = tuple(self.tokens[before:])
        chunk = Chunk(
            request_id=self.id,
            token_ids=added,
            text=self.detokenizer.take(last=self.finish_reason is not None),
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.output_tokens,
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens,
            in_thought=self.in_thought,
            resolved=self._resolved() if added and before == self.prompt_tokens else None,
        )
        if not (self.logprobs and nodes):
            return chunk
        prompt_logprobs = tuple(self.logprobs.prompt) if before == self.prompt_tokens else ()
        return replace(chunk, logprobs=self.logprobs.score_path(nodes, added), prompt_logprobs=prompt_logprobs)

    def _resolved(self) -> Resolved:
        return Resolved(tuple(self.tokens[: self.prompt_tokens]), self.sampling, self.eos_token_ids)

    def _append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        is_eos = token in self.eos_token_ids
        if not is_eos:
            self.detokenizer.push(token, may_stop=self.output_tokens > self.sampling.min_tokens)
        grammar_finish = self.logits_processor.push(token) if self.logits_processor else None
        if grammar_finish:
            return grammar_finish
        if is_eos or self.detokenizer.stopped:
            return FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) >= self._max_len else None
