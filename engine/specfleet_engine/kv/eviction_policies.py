"""The eviction policies. One object serves one sequence, and knows its tokens by their positions."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from specfleet_api.settings import Eviction

Positions = NDArray[np.int64]
TokenScores = NDArray[np.floating]


class EvictionPolicy(Protocol):
    window: int | None
    """Of a prompt's tokens, how many of the last it observes. None is all; with 0 it observes no output either."""

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        """`tokens` further tokens of the text have together paid this attention to these positions."""

    def worth(self, positions: Positions, keep: int) -> TokenScores:
        """For rising positions, of which the `keep` that are worth most will stay."""


class SlidingWindow:
    """StreamingLLM: the sinks, which stay under every rule, and the latest tokens."""

    window: int | None = 0

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        pass

    def worth(self, positions: Positions, keep: int) -> TokenScores:
        return positions.astype(np.float64)


class H2O:
    """Half for the latest tokens, and half for those that have had the most attention so far."""

    window: int | None = None

    def __init__(self) -> None:
        self._totals = np.zeros(0)

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        if (end := positions[-1] + 1) > len(self._totals):
            self._totals = np.pad(self._totals, (0, end))
        self._totals[positions] += weights

    def worth(self, positions: Positions, keep: int) -> TokenScores:
        worth = self._totals[positions]
        worth[-(keep // 2) :] = np.inf
        return worth


class SnapKV:
    """The latest tokens, and the neighbourhoods of what they attend to."""

    LATEST, NEIGHBOURS = 32, 3
    window: int | None = LATEST

    def __init__(self) -> None:
        self._seen: deque[tuple[Positions, TokenScores, int]] = deque()
        self._tokens = 0

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        self._seen.append((positions, weights.copy(), tokens))
        self._tokens += tokens
        while self._tokens - self._seen[0][2] >= self.LATEST:
            self._tokens -= self._seen.popleft()[2]

    def worth(self, positions: Positions, keep: int) -> TokenScores:
        totals = np.zeros(positions[-1] + 1)
        for seen, weights, _ in self._seen:
            totals[seen] += weights
        earlier = np.pad(totals[positions[: -self.LATEST]], self.NEIGHBOURS)
        pooled = sliding_window_view(earlier, 2 * self.NEIGHBOURS + 1).max(axis=1)
        return np.concatenate([pooled, np.full(self.LATEST, np.inf)])


class Sketch:
    """0.7 for recency and 0.3 for how often a token had more than an even share of attention, by a Count-Min sketch."""

    window: int | None = None
    _BITS = 13
    _MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F])[:, None]

    def __init__(self) -> None:
        self._counts = np.zeros(len(self._MULTIPLIERS) << self._BITS, np.float32)

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        np.add.at(self._counts, self._cells(positions[weights * len(positions) > tokens]), np.float32(tokens))

    def worth(self, positions: Positions, keep: int) -> TokenScores:
        counts: TokenScores = self._counts[self._cells(positions)].min(axis=0)
        self._counts /= 2  # or evicted tokens would fill the sketch
        return 0.7 * np.linspace(0, 1, len(positions)) + 0.3 * counts / max(1e-9, float(counts.max()))

    def _cells(self, positions: Positions) -> Positions:
        """[rows, positions]"""
        columns: Positions = (positions * self._MULTIPLIERS & 0xFFFFFFFF) >> (32 - self._BITS)
        return columns + (np.arange(len(columns))[:, None] << self._BITS)


EVICTION_POLICIES: dict[Eviction, Callable[[], EvictionPolicy]] = {
    Eviction.SLIDING_WINDOW: SlidingWindow,
    Eviction.H2O: H2O,
    Eviction.SNAP_KV: SnapKV,
    Eviction.SKETCH: Sketch,
}
