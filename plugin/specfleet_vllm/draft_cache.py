"""Tracks which tokens the draft model has computed, so that it can rest at K = 0 and catch up later.

vLLM keeps the draft's KV in the same blocks as the target's. So a block that was filled while the draft rested lacks
the draft's half, in the prefix cache too. That can only lower acceptance: the target verifies every token.
"""

from collections import OrderedDict
from collections.abc import Sequence

from specfleet_vllm.step import DraftPlan, RequestState


class DraftCache:
    def __init__(self, *, block_size: int, max_blocks: int, max_pass_tokens: int) -> None:
        self._block_size = block_size
        self._max_blocks = max_blocks
        self._max_pass_tokens = max_pass_tokens
        self._drafted_blocks: OrderedDict[bytes, None] = OrderedDict()
        """The hashes of the blocks that hold the draft's KV, least recently used first."""

    def admit(self, request: RequestState) -> None:
        request.drafted_tokens = 0
        request.recorded_blocks = request.cached_tokens // self._block_size
        self._skip_drafted_prefix(request)

    def lag_tokens(self, requests: Sequence[RequestState]) -> int:
        """The tokens that a catch-up of all these requests would compute. A shared prefix counts once."""
        total = 0
        prefixes = set()
        for request in requests:
            total += request.lag_tokens
            shared = self._skip_drafted_prefix(request)
            if shared:
                prefix = request.block_hashes[request.cached_tokens // self._block_size - 1]
                total -= shared * (prefix in prefixes)
                prefixes.add(prefix)
        return total

    def room_tokens(self, requests: Sequence[RequestState]) -> int:
        """The tokens that one step can catch up on. Its pass has a row for every request."""
        return self._max_pass_tokens - len(requests)

    def rest(self, requests: Sequence[RequestState]) -> DraftPlan:
        """Plans a step without the draft."""
        for request in requests:
            if request.drafted_tokens is None:
                request.drafted_tokens = request.computed_tokens
            self._record_new_blocks(request)
        return DraftPlan(run=False)

    def run(self, requests: Sequence[RequestState], wanted: Sequence[RequestState]) -> DraftPlan:
        """Plans a step with the draft, which first catches up on as much of the `wanted` requests as one pass holds."""
        budget_tokens = self.room_tokens(requests)
        spans = {}
        for request in sorted(wanted, key=lambda each: each.lag_tokens):
            self._skip_drafted_prefix(request)
            tokens = min(request.lag_tokens, budget_tokens)
            if request.drafted_tokens is not None and tokens > 0:
                span = range(request.drafted_tokens, request.drafted_tokens + tokens)
                spans[request.id] = span
                self._record(request, span.start, span.stop, drafted=True)
                is_level = tokens == request.lag_tokens
                request.drafted_tokens = None if is_level else min(span.stop, request.computed_tokens)
                budget_tokens -= tokens
        for request in requests:
            if request.lag_tokens == 0:
                request.drafted_tokens = None
            self._record_new_blocks(request)
        if not spans:
            return DraftPlan()
        # The pass must have the step's own rows. The others get a token that the step's own pass then writes again.
        fillers = {each.id: range(each.computed_tokens, each.computed_tokens + 1) for each in requests}
        return DraftPlan(catch_up=fillers | spans)

    def _skip_drafted_prefix(self, request: RequestState) -> int:
        """Moves past the cached blocks that the draft has computed for anyone. Returns the cached tokens left."""
        if request.drafted_tokens is None:
            return 0
        size = self._block_size
        cached_blocks = min(request.cached_tokens // size, len(request.block_hashes))
        for block in range(request.drafted_tokens // size, cached_blocks):
            if request.block_hashes[block] not in self._drafted_blocks:
                return cached_blocks * size - request.drafted_tokens
            self._drafted_blocks.move_to_end(request.block_hashes[block])
            request.drafted_tokens = (block + 1) * size
        return 0

    def _record_new_blocks(self, request: RequestState) -> None:
        """Records the blocks that the target fills in this step."""
        full_blocks = min((request.computed_tokens + request.new_tokens) // self._block_size, len(request.block_hashes))
        if full_blocks > request.recorded_blocks:
            start = request.recorded_blocks * self._block_size
            self._record(request, start, full_blocks * self._block_size, drafted=request.drafted_tokens is None)
            request.recorded_blocks = full_blocks

    def _record(self, request: RequestState, start: int, stop: int, *, drafted: bool) -> None:
        """Records the blocks that end between these two positions."""
        for block_hash in request.block_hashes[start // self._block_size : stop // self._block_size]:
            self._drafted_blocks.pop(block_hash, None)
            if drafted:
                self._drafted_blocks[block_hash] = None
        while len(self._drafted_blocks) > self._max_blocks:
            self._drafted_blocks.popitem(last=False)
