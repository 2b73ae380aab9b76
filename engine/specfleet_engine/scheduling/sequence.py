"""One request's state inside the engine."""

import secrets
from dataclasses import replace
from typing import TYPE_CHECKING

from specfleet_api.cache_scope import CacheScope
from specfleet_api.generation import Chunk, FinishReason, Logprob, Request, Resolved
from specfleet_engine.kernels.forward_batch import GREEDY, SamplingMetadata, pack_sampling
from specfleet_engine.kernels.sampling import noise_key
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.loader.peft_adapter import AdapterWeights
from specfleet_engine.sampling.logits_processor import LogitsProcessor
from specfleet_engine.sampling.logprobs import Logprobs
from specfleet_engine.sampling.top_tokens import TopTokens
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer

if TYPE_CHECKING:  # That module needs llguidance, which an engine may do without.
    from specfleet_engine.sampling.grammar import Grammar

_GREEDY_BELOW_TEMPERATURE = 1e-5
_KEY_BYTES = 8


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
        self.tenant = request.tenant
        self.priority = request.priority
        """Lower goes first, within its tenant."""
        self.caller = request.caller or request.id
        """Sequences with the same one share one turn of the scheduler."""
        self.scope = CacheScope.of(request)
        self.tokens = list(prompt)
        """The known tokens: the prompt, then the output. While decoding, all but the last have been computed."""
        self.prompt_tokens = len(prompt)
        self.in_thought = False
        """Whether the output begins inside a thought that the prompt has opened."""
        self.kv = kv
        self.adapter: AdapterWeights | None = None
        """Its LoRA adapter. Holding it here keeps one that is replaced or removed until the request ends."""
        self.adapter_slot = 0
        """The adapter's slot in the target, or 0 for none."""
        self.is_awaited = False
        """Whether another tenant waits for that slot. Its prompt then goes before the rest of its tenant's."""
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
        self.max_len = min(max_len, len(prompt) + (self.sampling.max_tokens or max_len))
        self.first_token_at: float | None = None
        """When this engine made its first token, on the engine's clock."""
        self.first_token_count = 0
        """How long its output was then. It is above 1 for a reply that began elsewhere."""
        unkeyed = SamplingMetadata(self.sampling.temperature, self.sampling.top_p, self.sampling.top_k, 0)
        self.packed_sampling = pack_sampling([GREEDY if self.greedy else unkeyed]).tobytes()
        self._detokenized_tokens = len(prompt)
        self._chunked_tokens = len(prompt)
        self._noise_keys = b""
        self._first_noise_key = 0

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
        length = len(self.tokens)
        return length - self.kv.computed - self.kv.dropped == 1 and length > self.prompt_tokens

    @property
    def speculates(self) -> bool:
        return self.decoding and self.may_speculate

    @property
    def max_depth(self) -> int:
        """The deepest draft that does not run past the last token that this request may have."""
        return self.max_len - len(self.tokens) - 1

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        """How to sample the token after the one at `position`. The target and the draft get the same noise."""
        if self.greedy:
            return GREEDY
        key = noise_key(self.seed, position + 1 - self.prompt_tokens, self.sampling.choice)
        return SamplingMetadata(self.sampling.temperature, self.sampling.top_p, self.sampling.top_k, key)

    def noise_keys(self, count: int) -> bytes:
        """The keys of the next `count` output positions, each of 8 bytes. None is hashed twice."""
        first = len(self.tokens) - self.prompt_tokens
        keys = self._noise_keys[_KEY_BYTES * (first - self._first_noise_key) :]
        for position in range(first + len(keys) // _KEY_BYTES, first + count):
            keys += noise_key(self.seed, position, self.sampling.choice).to_bytes(_KEY_BYTES, "little")
        self._noise_keys = keys
        self._first_noise_key = first
        return keys[: _KEY_BYTES * count]

    def extend(self, tokens: list[int]) -> None:
        """Appends tokens up to the first that finishes the request."""
        known = self.tokens
        for token in tokens:
            known.append(token)
            reason = None
            if token in self.eos_token_ids or (self.sampling.stop and self._detokenize()):
                reason = FinishReason.STOP
            elif len(known) >= self.max_len:
                reason = FinishReason.LENGTH
            if self.logits_processor:
                reason = self.logits_processor.push(token) or reason
            if reason:
                self.finish_reason = reason
                return

    def take_chunk(self, logprobs: tuple[Logprob, ...] = ()) -> Chunk:
        """Returns what has been added to the reply since the last chunk."""
        known = self.tokens
        before = self._chunked_tokens
        self._chunked_tokens = len(known)
        self._detokenize()
        chunk = Chunk(
            self.id,
            tuple(known[before:]),
            self.detokenizer.take(self.finish_reason is not None),
            prompt_tokens=self.prompt_tokens,
            completion_tokens=len(known) - self.prompt_tokens,
            finish_reason=self.finish_reason,
            cached_tokens=self.cached_tokens,
            logprobs=logprobs[: len(known) - before],
            in_thought=self.in_thought,
            stop_string=self.detokenizer.stop_string,
            reply_format=self.sampling.reply_format,
            reasoning_tokens=self.detokenizer.reasoning_tokens,
        )
        return self._as_first(chunk) if before == self.prompt_tokens < len(known) else chunk

    def _detokenize(self) -> bool:
        """Gives the detokenizer the tokens that it lacks. Returns whether it has found a stop string."""
        while self._detokenized_tokens < len(self.tokens):
            token = self.tokens[self._detokenized_tokens]
            self._detokenized_tokens += 1
            if token not in self.eos_token_ids:
                self.detokenizer.push(token, self._detokenized_tokens - self.prompt_tokens > self.sampling.min_tokens)
        return self.detokenizer.stopped

    def _as_first(self, chunk: Chunk) -> Chunk:
        """Adds what only the chunk with the first token carries."""
        resolved = Resolved(tuple(self.tokens[: self.prompt_tokens]), self.sampling, self.eos_token_ids)
        return replace(chunk, resolved=resolved, prompt_logprobs=tuple(self.logprobs.prompt) if self.logprobs else ())
