"""One request's state inside the engine."""

import hashlib
import secrets
from dataclasses import replace

from specfleet_api.generation import Chunk, FinishReason, Request
from specfleet_engine.kernels.forward_batch import GREEDY, SamplingMetadata
from specfleet_engine.kernels.sampling import noise_key
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.sampling.logits_processor import LogitsProcessor
from specfleet_engine.sampling.logprobs import Logprobs
from specfleet_engine.tokenizer.detokenizer import IncrementalDetokenizer

_GREEDY_BELOW = 1e-5


class Sequence:
    def __init__(
        self,
        request: Request,
        prompt: list[int],
        text: IncrementalDetokenizer,
        kv: PageTable,
        max_len: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        self.id, self.sampling = request.id, request.sampling
        self.cache_salt = hashlib.sha256(request.cache_salt.encode(errors="surrogatepass")).hexdigest()
        """A digest, since what is stored under it outlives the request, and a salt may be long."""
        self.tokens = list(prompt)
        """The prompt, then the output. All but the last are computed once the sequence is decoding."""
        self.prompt_tokens = len(prompt)
        self.kv = kv
        self.cached_tokens = 0
        """Of the prompt, those that came from the prefix cache."""
        self.finish_reason: FinishReason | None = None
        self.started_at: float | None = None
        self.greedy = self.sampling.temperature < _GREEDY_BELOW
        self.drafted = self.accepted = 0
        self.lag_tokens = 0.0
        """How far speculation, its neighbours' too, has put it behind plain decoding. Negative if it is ahead."""
        self.may_speculate = True
        self.seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
        self._limit = min(max_len, len(prompt) + (self.sampling.max_tokens or max_len))
        self.eos_token_ids = frozenset(self.sampling.stop_token_ids) | (
            frozenset() if self.sampling.ignore_eos else eos_token_ids
        )
        self.logits_processor: LogitsProcessor | None = None
        self.logprobs: Logprobs | None = None
        self._text = text

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def pending(self) -> int:
        """Known tokens that the target has yet to compute."""
        return len(self.tokens) - self.kv.num_computed_tokens

    @property
    def slots(self) -> int:
        """What the known tokens take of the target's cache."""
        return len(self.tokens) - self.kv.dropped

    @property
    def decoding(self) -> bool:
        return self.pending == 1 and self.output_tokens > 0

    @property
    def speculates(self) -> bool:
        return self.decoding and self.may_speculate

    @property
    def max_depth(self) -> int:
        """A deeper draft would run past the last token that this request may have."""
        return self._limit - len(self.tokens) - 1

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        """How to pick the token that follows the one at `position`. Target and draft are given the same."""
        if self.greedy:
            return GREEDY
        key = noise_key(self.seed, position + 1 - self.prompt_tokens, self.sampling.choice)
        return SamplingMetadata(self.sampling.temperature, self.sampling.top_p, self.sampling.top_k, key)

    def extend(self, tokens: list[int], nodes: list[int] | None = None) -> Chunk:
        """Takes tokens up to the first that finishes the request, and drops the rest. They were drawn at `nodes`."""
        before = len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            if token not in self.eos_token_ids:
                self._text.push(token, may_stop=self.output_tokens > self.sampling.min_tokens)
            if self.logits_processor and (verdict := self.logits_processor.push(token)):
                self.finish_reason = verdict
            elif token in self.eos_token_ids or self._text.stopped:
                self.finish_reason = FinishReason.STOP
            elif len(self.tokens) >= self._limit:
                self.finish_reason = FinishReason.LENGTH
            if self.finish_reason:
                break
        text = self._text.take(last=self.finish_reason is not None)
        added, counts = tuple(self.tokens[before:]), (self.prompt_tokens, self.output_tokens)
        chunk = Chunk(self.id, added, text, *counts, self.finish_reason, self.cached_tokens)
        if not (self.logprobs and nodes):
            return chunk
        prompt = tuple(self.logprobs.prompt) if before == self.prompt_tokens else ()
        return replace(chunk, logprobs=self.logprobs.along(nodes, added), prompt_logprobs=prompt)
