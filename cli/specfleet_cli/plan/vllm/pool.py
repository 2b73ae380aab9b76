"""How many sequences vLLM's KV pool holds, given how it cuts the pool into blocks."""

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass

from specfleet_api.resource import Spec
from specfleet_api.util.quantity import format_bytes
from specfleet_cli.plan.planner import SequenceCapacity
from specfleet_cli.plan.vllm.cache import LayerCache

_BLOCK_TOKENS = {"cuda": 16, "cpu": 128}
_BATCHES_IN_FLIGHT = {"cuda": 2, "cpu": 1}
"""A window keeps the tokens of every batch that has not ended."""
_RECURRENT_K = 3
"""The plugin's largest K for a target with a recurrent state, of which each draft token takes a copy."""
_SIMILAR_COUNTS = 1.5
"""Groups of layers are as large as the rarest kind, or as the commonest if that is less than so many times larger."""


@dataclass(frozen=True)
class Pool:
    """One rank's KV pool, which the target's layers and the draft's share."""

    spec: Spec
    layers: list[LayerCache]
    size_bytes: int

    def capacity(self, tokens: int) -> SequenceCapacity:
        """vLLM keeps the draft's KV at every K, so as many sequences run with speculation as without."""
        count = min(self.spec.batching.max_sequences, self.size_bytes // self._sequence_bytes(tokens, 0))
        return SequenceCapacity(tokens, count, count if self.spec.draft else None)

    def problem(self, max_len: int) -> str | None:
        """vLLM does not start unless one request of the greatest length fits."""
        longest = self.longest_request(max_len)
        if longest == max_len:
            return None
        remedy = f"set target.maxModelLen to at most {longest}" if longest else "give it more memory"
        return f"a request of {max_len} tokens does not fit the KV pool of {format_bytes(self.size_bytes)}; {remedy}"

    def longest_request(self, max_len: int) -> int:
        in_flight = _BATCHES_IN_FLIGHT[self.spec.device] * self.spec.batching.max_tokens
        lengths = range(1, max_len + 1)
        return bisect_right(lengths, self.size_bytes, key=lambda tokens: self._sequence_bytes(tokens, in_flight))

    def _sequence_bytes(self, tokens: int, in_flight_tokens: int) -> int:
        """Returns the cache of one sequence, in whole blocks and whole groups of layers."""
        block_tokens = self._block_tokens()
        page_bytes = block_tokens * max(layer.token_bytes for layer in self.layers)
        by_kind: dict[int | str | None, list[int]] = defaultdict(list)
        for layer in self.layers:
            blocks = math.ceil(tokens / block_tokens)
            if layer.window:  # A window seldom starts where a block does.
                blocks = min(blocks, math.ceil((layer.window - 1 + in_flight_tokens) / block_tokens) + 1)
            if layer.token_bytes:
                by_kind[layer.window].append(blocks * block_tokens * layer.token_bytes)
            if layer.state_bytes:
                by_kind["state"].append(self._state_copies() * max(layer.state_bytes, page_bytes))
        counts = [len(sizes) for sizes in by_kind.values()]
        group = max(counts) if max(counts) < _SIMILAR_COUNTS * min(counts) else min(counts)
        total = sum(sum(sizes) + -len(sizes) % group * max(sizes) for sizes in by_kind.values())
        return math.ceil(total / self.spec.target.pipeline_parallel)

    def _block_tokens(self) -> int:
        """All blocks have one size in bytes, so an attention's grows until a state fits in it."""
        usual = _BLOCK_TOKENS[self.spec.device]
        token_bytes = max(layer.token_bytes for layer in self.layers)
        state_bytes = max(layer.state_bytes for layer in self.layers)
        return usual * math.ceil(state_bytes / (usual * token_bytes)) if state_bytes and token_bytes else usual

    def _state_copies(self) -> int:
        spec = self.spec
        k = min(spec.speculation.max_k, _RECURRENT_K) if spec.draft or spec.speculation.lookup else 0
        return 1 + spec.kv_cache.prefix_caching + k
