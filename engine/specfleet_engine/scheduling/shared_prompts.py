"""Computes a prompt once for all of a request's choices, with or without the prefix cache.

The first choice to run is the leader, and the others wait for it. Its KV is then put in the pool's cache, down to the
last partial page, under keys that only its siblings know. That holds no page, so a full pool may take it back, and the
next choice then leads again.
"""

import secrets
from collections.abc import Hashable
from dataclasses import dataclass, field

from specfleet_api.generation import Logprob
from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.kv import prefix
from specfleet_engine.kv.pool import CachedPages, PageKey, PageKind, PagePool, PageTable
from specfleet_engine.scheduling.sequence import Sequence


@dataclass
class _Group:
    """The sequences of one caller that have the same prompt."""

    key: Hashable
    members: dict[Sequence, None] = field(default_factory=dict)
    leader: Sequence | None = None
    """The member that last set out to compute the prompt."""
    cached_tokens: int | None = None
    """What the first leader found in the prefix cache. All members report it, since they are one request."""
    pages: CachedPages = CachedPages([], 0)  # noqa: RUF009
    private_keys: list[PageKey] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)


class SharedPrompts:
    """Finds the pages that a sequence can start from: its own, the prefix cache's, or a sibling's."""

    def __init__(self, pool: PagePool, runner: ModelRunner) -> None:
        self._pool = pool
        self._runner = runner
        self._by_key: dict[Hashable, _Group] = {}
        self._groups: dict[Sequence, _Group] = {}
        self.recomputed_tokens = 1
        """The end of a prompt that each sequence computes itself, for its logits or its attention scores."""

    def add(self, sequence: Sequence) -> None:
        prompt = tuple(sequence.tokens[: sequence.prompt_tokens])
        scored_top = sequence.sampling.logprobs if sequence.logprobs and sequence.logprobs.prompt else None
        key = (sequence.tenant, sequence.caller, sequence.priority, sequence.scope, prompt, scored_top)
        group = self._by_key.setdefault(key, _Group(key))
        group.members[sequence] = None
        self._groups[sequence] = group

    def remove(self, sequence: Sequence) -> None:
        group = self._groups.pop(sequence)
        del group.members[sequence]
        if not group.members:
            del self._by_key[group.key]
            self._discard_private_pages(group)

    def has_siblings(self, sequence: Sequence) -> bool:
        return len(self._groups[sequence].members) > 1

    def awaits_leader(self, sequence: Sequence) -> bool:
        leader = self._groups[sequence].leader
        return bool(leader and leader.kv.pages and leader.kv.num_computed_tokens < leader.prompt_tokens)

    def follows(self, sequence: Sequence) -> bool:
        """Whether a sibling has begun on its prompt."""
        return self._groups[sequence].cached_tokens is not None

    def find(self, sequence: Sequence) -> CachedPages:
        found = prefix.find(sequence.kv, sequence.tokens, self.recomputed_tokens)
        group = self._groups[sequence]
        if found.dropped or found.computed >= self._shared_tokens(sequence) or not self.follows(sequence):
            return found
        self._publish(group)
        return max(found, prefix.still_cached(sequence.kv, group.pages), key=lambda pages: pages.computed)

    def attach(self, sequence: Sequence, found: CachedPages) -> None:
        """Starts the sequence from what `find` gave. It gets its own copy of a sibling's partial block."""
        table = sequence.kv
        prefix.attach(table, found)
        full_blocks, tail_tokens = divmod(table.computed, table.page_tokens)
        tail = full_blocks * table.groups
        if tail_tokens and self._pool.key_of(table.pages[tail]):
            table.num_cached_pages = min(table.num_cached_pages, full_blocks)
            copies = self._copy(table, full_blocks, tail_tokens)
            for at, copy in enumerate(copies, tail):
                self._pool.release(table.pages[at])
                table.pages[at] = copy
            if not copies:
                table.truncate(full_blocks * table.page_tokens)
        prefix.bookmark_windows(table, sequence.tokens, sequence.prompt_tokens)
        logprobs = self._groups[sequence].logprobs
        if logprobs and sequence.logprobs:
            sequence.logprobs.prompt = logprobs

    def on_admitted(self, sequence: Sequence) -> None:
        group = self._groups[sequence]
        if group.cached_tokens is None:
            group.cached_tokens = min(sequence.kv.computed, sequence.prompt_tokens)
        if sequence.first_token_at is None:  # One that has waited again for its adapter's slot is in a new group.
            sequence.cached_tokens = group.cached_tokens
        if sequence.kv.num_computed_tokens < self._shared_tokens(sequence):
            group.leader = sequence

    def on_prefilled(self, sequence: Sequence) -> None:
        """Publishes the prompt at once, since the sequence may finish or evict before its siblings start."""
        group = self._groups[sequence]
        if any(not member.kv.pages for member in group.members):
            self._publish(group)

    def _shared_tokens(self, sequence: Sequence) -> int:
        return max(0, sequence.prompt_tokens - self.recomputed_tokens)

    def _publish(self, group: _Group) -> None:
        """Caches the prompt from a member that holds all of it, unless it is still cached."""
        if group.pages.keys and all(key in self._pool for key in group.pages.keys if key):
            return
        source = next((member for member in group.members if self._holds_prompt(member)), None)
        if source is None:
            return
        table = source.kv
        full_blocks, tail_tokens = divmod(self._shared_tokens(source), table.page_tokens)

        def key_at(at: int) -> PageKey:
            page = table.pages[at]
            return self._pool.key_of(page) or self._cache_privately(group, page, at % table.groups)

        group.pages = prefix.pages_up_to(table, full_blocks * table.page_tokens, key_at)
        copies = self._copy(table, full_blocks, tail_tokens) if tail_tokens else []
        if copies:
            keys = [self._cache_privately(group, copy, layer_group) for layer_group, copy in enumerate(copies)]
            group.pages = CachedPages([*group.pages.keys, *keys], self._shared_tokens(source))
        for copy in copies:
            self._pool.release(copy)
        if source.logprobs:
            group.logprobs = source.logprobs.prompt

    def _cache_privately(self, group: _Group, page: int, layer_group: int) -> PageKey:
        key = PageKey(PageKind.TARGET, secrets.token_bytes(16), layer_group)
        self._pool.cache_page(page, key)
        group.private_keys.append(key)
        return key

    def _discard_private_pages(self, group: _Group) -> None:
        for key in group.private_keys:
            self._pool.discard(key)

    def _copy(self, table: PageTable, block: int, tokens: int) -> list[int]:
        """Returns new pages with the first `tokens` of the table's block, or none if there is no room."""
        if not self._pool.make_room(table.groups):
            return []
        copies = [self._pool.take() for _ in range(table.groups)]
        self._runner.copy_block(table.pages[block * table.groups : (block + 1) * table.groups], copies, tokens)
        return copies

    def _holds_prompt(self, sequence: Sequence) -> bool:
        table = sequence.kv
        has_computed = table.computed >= sequence.prompt_tokens and not table.dropped
        return has_computed and table.holds_context(self._shared_tokens(sequence))
