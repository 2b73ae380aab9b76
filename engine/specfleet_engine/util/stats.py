"""What the engine counts, as plain numbers that any thread may read."""

from dataclasses import dataclass, field

from specfleet_api.policy import K_LIMIT


@dataclass
class Stats:
    """`specfleet_api.metrics` says what each figure means."""

    kv_pages: int = 0
    kv_page_tokens: int = 0
    """Tokens of the target in one page."""

    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    k: int = 0
    """The draft depth in force: 0 in fallback, when disabled, and without a draft model."""
    level_cost: float | None = None

    prompt_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_per_position: list[int] = field(default_factory=lambda: [0] * K_LIMIT)
    trials: int = 0
    trials_per_position: list[int] = field(default_factory=lambda: [0] * K_LIMIT)
    hits: int = 0
    decode_seconds: float = 0.0
    plain_seconds: float = 0.0
    late_drafts: int = 0

    cached_pages: int = 0
    host_pages: int = 0
    host_used: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    swapped_out: int = 0
    swapped_in: int = 0
    evicted_tokens: int = 0
    compaction_seconds: float = 0.0
