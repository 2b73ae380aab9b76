"""Estimates the time that speculation saves against plain decoding.

Plain decoding gives every request one token a step. With speculation some replies end early, and the batch shrinks
where plain decoding's would not have. A token is dear in a small batch, so pricing it there would overstate the saving.
So the meter follows plain decoding's own progress, and a reply that has ended keeps its place in that batch until it
would have ended there too, or until a new request takes the place.
"""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

SOURCES = ("draft", "lookup")
"""What proposes tokens. Lookup includes the tokens that a grammar forces."""
_SHARE_DECAY = 0.99
_TIE_STEPS = 1e-6


class BySource(NamedTuple):
    """A figure for each of `SOURCES`."""

    draft: float = 0
    lookup: float = 0


@dataclass
class Totals:
    """The counters. Net of its cost, a source has saved `saved_s - spent_s`."""

    busy_s: float = 0
    saved_s: list[float] = field(default_factory=lambda: [0.0] * len(SOURCES))
    spent_s: list[float] = field(default_factory=lambda: [0.0] * len(SOURCES))


class SavingsMeter:
    """Adds up what each source's accepted tokens would have taken, and what proposing and verifying took instead."""

    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self._steps = 0.0
        """The steps that plain decoding would have taken so far."""
        self._early_ends: list[float] = []
        """A heap of the steps at which plain decoding would end the replies that have ended before it."""
        self._recent_tokens = BySource()
        """Accepted tokens, with decay."""
        self._plain_step_s = 0.0

    def join(self, output_tokens: int) -> float:
        """Notes a reply that starts to decode with so many tokens. Returns the step at which it would have had none."""
        if self._early_ends:
            heapq.heappop(self._early_ends)
        return self._steps - output_tokens

    def leave(self, joined_at: float, output_tokens: int) -> None:
        """Notes a reply's end. `joined_at` is what `join` returned."""
        if joined_at + output_tokens > self._steps + _TIE_STEPS:
            heapq.heappush(self._early_ends, joined_at + output_tokens)

    def go_idle(self) -> None:
        """Notes that no reply is left. Plain decoding would have gone on until its last one ended."""
        if self._early_ends:
            self._share_out(self.totals.saved_s, (max(self._early_ends) - self._steps) * self._plain_step_s)
            self._early_ends.clear()

    def plain_batch(self, decoding: int) -> int:
        """The requests in plain decoding's batch, while so many decode here."""
        return decoding + len(self._early_ends)

    def count_tokens(self, accepted: BySource, *, decoded: int, batch: int, step_s: float, batch_step_s: float) -> None:
        """Counts a step in which `decoded` replies each got a token, beside the `accepted` ones.

        A plain step takes `step_s` for those replies alone, and `batch_step_s` for the `batch` of `plain_batch`.
        """
        if not decoded:
            return
        token_s = batch_step_s / batch
        for index, tokens in enumerate(accepted):
            self.totals.saved_s[index] += tokens * token_s
        if any(accepted):
            recent = zip(self._recent_tokens, accepted, strict=True)
            self._recent_tokens = BySource(*(_SHARE_DECAY * old + new for old, new in recent))
        if batch > decoded:
            self._share_out(self.totals.spent_s, max(0, step_s - decoded * token_s))
        self._plain_step_s = step_s
        self._steps += (decoded + sum(accepted)) / batch
        while self._early_ends and self._early_ends[0] <= self._steps + _TIE_STEPS:
            heapq.heappop(self._early_ends)

    def count_time(self, step_s: float, extra_s: BySource) -> None:
        """Counts any step's time, of which `extra_s` went on proposing, and on verifying drafts."""
        self.totals.busy_s += step_s
        for index, seconds in enumerate(extra_s):
            self.totals.spent_s[index] += max(0, seconds)

    def _share_out(self, counters: list[float], seconds: float) -> None:
        """Divides time that no one source caused by their recent tokens."""
        total = sum(self._recent_tokens)
        for index, tokens in enumerate(self._recent_tokens if total else BySource(draft=1)):
            counters[index] += seconds * tokens / (total or 1)
