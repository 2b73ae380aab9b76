"""How long a model's pass takes: timed at start, and corrected by every pass that draws."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

from specfleet_engine.kernels.forward_batch import ForwardBatch

_SIZES = (1, 2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LINEAR_PAST = 2.5
"""Once a pass takes this many times the smallest, arithmetic bounds it, and time grows in a straight line."""
_PACE_RATE, _REGION_RATE, _SHAPE_RATE = 0.1, 0.08, 0.04


class PassSize(NamedTuple):
    tokens: int
    keys: int
    """Cached tokens that the pass reads."""
    pairs: int
    """Over its tokens, the keys that each attends to."""

    @classmethod
    def of(cls, forward_batch: ForwardBatch) -> "PassSize":
        return cls(
            sum(len(seq_slice.tokens) for seq_slice in forward_batch),
            sum(seq_slice.start for seq_slice in forward_batch),
            sum(seq_slice.start * len(seq_slice.tokens) for seq_slice in forward_batch),
        )


class CostCurve:
    def __init__(self, sizes: list[int], seconds: list[float], key_share: float = 0, pair_share: float = 0) -> None:
        """The shares give a key's bytes against the weights', and a pair's arithmetic against a token's."""
        self._sizes, self._seconds = sizes, seconds
        self._key_s = key_share * seconds[0]
        self._pair_s = pair_share * seconds[-1] / sizes[-1]
        self.pace = 1.0
        """How slow the machine is now, against when it was timed."""

    @classmethod
    def timed(cls, time_pass: Callable[[int], float], max_tokens: int, *shares: float, knee: int = 16) -> "CostCurve":
        """Up to `knee` tokens, every size is timed."""
        best = {1: min(time_pass(1), time_pass(1))}
        for size in _SIZES[1:]:
            if size > max_tokens or (size > knee and min(list(best.values())[-2:]) > _LINEAR_PAST * best[1]):
                break
            best[size] = time_pass(size)
        seconds = [min(first, time_pass(size)) for size, first in best.items()]
        # Noise only ever adds time, and no pass is dearer than a larger one.
        return cls(list(best), list(accumulate(reversed(seconds), min))[::-1], *shares)

    @property
    def sizes(self) -> list[int]:
        return self._sizes

    def seconds(self, load: PassSize) -> float:
        index, weight = self._place(load.tokens)
        if weight > 1:
            matrices = self._seconds[-1] * load.tokens / self._sizes[-1]
        else:
            matrices = self._seconds[index] * (1 - weight) + self._seconds[index + 1] * weight
        return self.pace * (matrices + self._key_s * load.keys + self._pair_s * load.pairs)

    def observe(self, load: PassSize, seconds: float) -> None:
        """An error moves all sizes, since a busy machine slows them alike; then nearby ones, since memory or arithmetic
        alone may have slowed; then its own.
        """
        error = min(max(seconds / self.seconds(load), 0.5), 2)
        self.pace *= error**_PACE_RATE
        for index, size in enumerate(self._sizes):
            nearness = min(size / load.tokens, load.tokens / size) ** 2
            self._seconds[index] *= error ** (_REGION_RATE * nearness)
        index, weight = self._place(load.tokens)
        self._seconds[index] *= error ** (_SHAPE_RATE * (1 - min(weight, 1)))
        self._seconds[index + 1] *= error ** (_SHAPE_RATE * min(weight, 1))

    def _place(self, tokens: int) -> tuple[int, float]:
        index = min(bisect_right(self._sizes, tokens), len(self._sizes) - 1) - 1
        return index, (tokens - self._sizes[index]) / (self._sizes[index + 1] - self._sizes[index])
