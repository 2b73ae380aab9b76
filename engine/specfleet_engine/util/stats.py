"""What the engine counts, as plain numbers that any thread may read."""

from dataclasses import dataclass, field

from specfleet_api.policy import K_LIMIT
from specfleet_store.savings import Totals


@dataclass
class Stats:
    """The engine's gauges and counters. `server/metrics.py` exports them, and `specfleet_api.metrics` defines each."""

    # Fixed at start.
    kv_pages: int = 0
    kv_page_tokens: int = 0
    """How many of the target's tokens one page holds."""
    kv_groups: int = 1
    """How many pages hold all the target's layers for those tokens."""
    kv_tokens: int = 0
    """How many tokens the pool holds, in requests of the greatest length."""
    host_pages: int = 0

    # Gauges.
    running: int = 0
    waiting: int = 0
    waiting_for_slot: int = 0
    """Further requests that wait, for their LoRA adapter to get a slot."""
    kv_usage: float = 0.0
    cached_pages: int = 0
    host_used: int = 0
    k: int = 0
    """The draft depth in use: 0 in fallback, when disabled, and without a draft model."""
    level_cost: float | None = None
    """What one more level of drafts adds to a step, as a share of a plain step."""
    draft_kv_share: float | None = None
    """The share of the room for KV that the draft takes, if this engine holds one."""

    # Counters of requests and of the KV cache.
    prompt_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    swapped_out: int = 0
    swapped_in: int = 0
    evicted_tokens: int = 0
    compaction_seconds: float = 0.0

    # Counters of speculation.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_per_position: list[int] = field(default_factory=lambda: [0] * K_LIMIT)
    trials: int = 0
    """Positions at which the draft model's first choice was compared with the target's token."""
    trials_per_position: list[int] = field(default_factory=lambda: [0] * K_LIMIT)
    hits: int = 0
    """The trials in which they were equal."""
    decode_seconds: float = 0.0
    plain_seconds: float = 0.0
    """An estimate of what the tokens of `decode_seconds` would have taken without speculation."""
    late_drafts: int = 0
    savings: Totals = field(default_factory=Totals)

    def prefix_tokens(self, pages: int) -> int:
        """How many tokens of cached prefixes so many pages hold."""
        return pages // self.kv_groups * self.kv_page_tokens
