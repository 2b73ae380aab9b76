"""The KV eviction policies, which rank a sequence's tokens so that the least useful can be dropped."""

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
    """Ranks the cached tokens of one sequence, which it knows by their positions."""

    window: int | None
    """The observation window: how many of the prompt's last tokens it needs attention scores from.

    None is all of them. With 0, it needs none from the output either.
    """

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        """Records the attention `weights` that `tokens` more query tokens have paid, in sum, to `positions`."""

    def score(self, positions: Positions, keep: int) -> TokenScores:
        """Returns a score for each of the ascending `positions`. The `keep` with the highest scores stay."""


class SlidingWindow:
    """StreamingLLM: keeps the latest tokens. The attention sinks at the start stay under every policy."""

    window: int | None = 0

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        pass

    def score(self, positions: Positions, keep: int) -> TokenScores:
        return positions.astype(np.float64)


class H2O:
    """Heavy hitters: half the budget goes to the latest tokens, and half to those with the most attention so far."""

    window: int | None = None

    def __init__(self) -> None:
        self._totals = np.zeros(0)

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        end = positions[-1] + 1
        if end > len(self._totals):
            self._totals = np.pad(self._totals, (0, end))
        self._totals[positions] += weights

    def score(self, positions: Positions, keep: int) -> TokenScores:
        scores = self._totals[positions]
        scores[-(keep // 2) :] = np.inf
        return scores


class SnapKV:
    """Keeps the latest tokens, and the neighbourhoods of the tokens that they attend to most."""

    LATEST = 32
    """The size of the observation window, whose tokens always stay."""
    NEIGHBOURS = 3
    """A token scores the most attention that any token within this distance has had (max pooling)."""
    window: int | None = LATEST

    def __init__(self) -> None:
        self._observations: deque[tuple[Positions, TokenScores, int]] = deque()
        """The fewest latest calls of `observe` that cover the window."""
        self._observed_tokens = 0

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        self._observations.append((positions, weights.copy(), tokens))
        self._observed_tokens += tokens
        while self._observed_tokens - self._observations[0][2] >= self.LATEST:
            self._observed_tokens -= self._observations.popleft()[2]

    def score(self, positions: Positions, keep: int) -> TokenScores:
        totals = np.zeros(positions[-1] + 1)
        for observed_positions, weights, _ in self._observations:
            totals[observed_positions] += weights
        earlier = np.pad(totals[positions[: -self.LATEST]], self.NEIGHBOURS)
        pooled = sliding_window_view(earlier, 2 * self.NEIGHBOURS + 1).max(axis=1)
        return np.concatenate([pooled, np.full(self.LATEST, np.inf)])


class Sketch:
    """Scores a token as 0.7 * recency + 0.3 * frequency, each from 0 to 1.

    The frequency is how often the token had more than an even share of attention, as a Count-Min sketch counts it.
    """

    window: int | None = None
    _BITS = 13
    """Each row of the sketch has 2 ** _BITS counters."""
    _MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F])[:, None]
    """One multiplicative hash for each row."""

    def __init__(self) -> None:
        self._counts = np.zeros(len(self._MULTIPLIERS) << self._BITS, np.float32)

    def observe(self, positions: Positions, weights: TokenScores, tokens: int) -> None:
        np.add.at(self._counts, self._cells(positions[weights * len(positions) > tokens]), np.float32(tokens))

    def score(self, positions: Positions, keep: int) -> TokenScores:
        counts: TokenScores = self._counts[self._cells(positions)].min(axis=0)
        self._counts /= 2  # Without this decay, evicted tokens would fill the sketch.
        return 0.7 * np.linspace(0, 1, len(positions)) + 0.3 * counts / max(1e-9, float(counts.max()))

    def _cells(self, positions: Positions) -> Positions:
        """Returns the index of each position's counter in each row of the sketch, as [rows, positions]."""
        columns: Positions = (positions * self._MULTIPLIERS & 0xFFFFFFFF) >> (32 - self._BITS)
        return columns + (np.arange(len(columns))[:, None] << self._BITS)


EVICTION_POLICIES: dict[Eviction, Callable[[], EvictionPolicy]] = {
    Eviction.SLIDING_WINDOW: SlidingWindow,
    Eviction.H2O: H2O,
    Eviction.SNAP_KV: SnapKV,
    Eviction.SKETCH: Sketch,
}
