"""Predicts how long a model's forward pass takes. It is timed at start, and corrected by real passes."""

import math
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import numpy as np

from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.util.arrays import Floats, Ints, total

_TIMED_SIZES = (1, 2, 4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_COMPUTE_BOUND_RATIO = 2.5
"""Once a pass takes this many times as long as the smallest, it is compute-bound, and time grows linearly."""
_GLOBAL_LEARNING_RATE = 0.2
_NEARBY_LEARNING_RATE = 0.08
_LOCAL_LEARNING_RATE = 0.04

_Slots = TypeVar("_Slots", int, Ints)


class LayerWindows:
    """The sliding windows of a model's layers. A pass does not pay for the keys behind them."""

    def __init__(self, windows: Sequence[int | None] = ()) -> None:
        """Takes each layer's window, or None for a layer that attends to the whole context."""
        self._layers = len(windows)
        self._layers_by_window = Counter(filter(None, windows))
        self.slide = any(windows)
        """Whether any layer has one."""

    def attended(self, slots: _Slots) -> _Slots:
        """How many keys of each such context a token attends to, in the mean layer."""
        if not self.slide:
            return slots
        behind = 0 * slots
        for window, layers in self._layers_by_window.items():
            behind += layers * (slots - window) * (slots > window)
        return slots - behind // self._layers


NO_WINDOWS = LayerWindows()


class PassSize(NamedTuple):
    """The three quantities on which a pass's time depends."""

    tokens: int
    keys: int
    """The cached tokens whose KV the pass reads, in the mean layer."""
    pairs: int
    """The pairs of a query and a cached key that it scores."""

    @classmethod
    def of(cls, forward_batch: ForwardBatch, windows: LayerWindows = NO_WINDOWS) -> "PassSize":
        contexts = windows.attended(forward_batch.starts)
        return cls(len(forward_batch.tokens), keys=total(contexts), pairs=int(contexts @ forward_batch.sizes))


class CostCurve:
    """A model's pass time, as a function of the pass's size.

    seconds = slowdown * (matmul_s(tokens) + key_s * keys + pair_s * pairs)

    `matmul_s` is interpolated between the timed sizes, and is proportional to the tokens beyond the largest.
    """

    def __init__(self, sizes: list[int], seconds: list[float], key_share: float = 0, pair_share: float = 0) -> None:
        """A pass of each of `sizes` tokens takes so many `seconds`.

        `key_share` is the bytes of one token's KV over those of the weights. `pair_share` is the arithmetic of one
        query-key pair over that of one token's matrix products.
        """
        self.sizes = sizes
        self._seconds = seconds
        self._key_s = key_share * seconds[0]
        self._pair_s = pair_share * seconds[-1] / sizes[-1]
        self.windows = NO_WINDOWS
        """Those of the model, by which a context's length becomes the keys of a `PassSize`."""
        self.prefill_token_s = math.inf
        """The time of each token in a long pass without logits, if that has been timed."""
        self.slowdown = 1.0
        """How much slower the machine is now than when it was timed."""
        self._recent_rates: list[float] = []
        """The mean of `_learning_rates` over the passes from which `slowdown` was learnt."""

    @classmethod
    def timed(cls, time_pass: Callable[[int], float], max_tokens: int, *shares: float, knee: int = 16) -> "CostCurve":
        """Times each size twice: all up to `knee` tokens, and larger ones until the pass is compute-bound."""
        first_times = {1: min(time_pass(1), time_pass(1))}
        for size in _TIMED_SIZES[1:]:
            compute_bound = min(list(first_times.values())[-2:]) > _COMPUTE_BOUND_RATIO * first_times[1]
            if size > max_tokens or (size > knee and compute_bound):
                break
            first_times[size] = time_pass(size)
        seconds = [min(first, time_pass(size)) for size, first in first_times.items()]
        # Noise only ever adds time, and no pass takes longer than a larger one.
        rising = list(accumulate(reversed(seconds), min))[::-1]
        return cls(list(first_times), rising, *shares)

    def seconds(self, size: PassSize) -> float:
        index, fraction = self._locate(size.tokens)
        if fraction > 1:
            matmul_s = self._seconds[-1] * size.tokens / self.sizes[-1]
        else:
            matmul_s = self._seconds[index] * (1 - fraction) + self._seconds[index + 1] * fraction
        return self.slowdown * (matmul_s + self._key_s * size.keys + self._pair_s * size.pairs)

    def prefill_seconds(self, tokens: Ints, pairs: Ints) -> Floats:
        """The time of each of several prefills."""
        matmul_s = np.interp(tokens, self.sizes, self._seconds) * np.maximum(tokens / self.sizes[-1], 1)
        matmul_s = np.minimum(matmul_s, self._seconds[0] + self.prefill_token_s * np.maximum(tokens, 1))
        return self.slowdown * (matmul_s + self._pair_s * pairs)

    def pack(self) -> bytes:
        """The curve as host/csrc/sizing.c reads it."""
        points = [0.0] * (2 * len(self.sizes))
        points[::2] = self.sizes
        points[1::2] = self._seconds
        return array("d", [len(self.sizes), self.slowdown, self._key_s, self._pair_s, *points]).tobytes()

    def observe(self, size: PassSize, seconds: float) -> None:
        """Corrects the curve by a real pass.

        All sizes move, since a busy machine slows them alike. The curve's shape moves only as far as this pass differs
        in size from the recent ones, since passes of one size say nothing of it. Otherwise a machine that slowed down
        during a run of large passes would make small ones look cheap.
        """
        ratio = min(max(seconds / self.seconds(size), 0.5), 2)
        self.slowdown *= ratio**_GLOBAL_LEARNING_RATE
        rates = self._learning_rates(size.tokens)
        self._recent_rates = self._recent_rates or list(rates)
        for index, rate in enumerate(rates):
            novelty = rate - self._recent_rates[index]
            self._seconds[index] *= ratio**novelty
            self._recent_rates[index] += _GLOBAL_LEARNING_RATE * novelty

    def _learning_rates(self, tokens: int) -> list[float]:
        """How much each timed size learns from a pass of `tokens`: more if it is near, and most the two around it."""
        rates = [_NEARBY_LEARNING_RATE * min(timed / tokens, tokens / timed) ** 2 for timed in self.sizes]
        index, fraction = self._locate(tokens)
        fraction = min(fraction, 1)
        rates[index] += _LOCAL_LEARNING_RATE * (1 - fraction)
        rates[index + 1] += _LOCAL_LEARNING_RATE * fraction
        return rates

    def _locate(self, tokens: int) -> tuple[int, float]:
        """The index of the timed size below `tokens`, and how far they are towards the next. Over 1 is off the end."""
        index = min(bisect_right(self.sizes, tokens), len(self.sizes) - 1) - 1
        return index, (tokens - self.sizes[index]) / (self.sizes[index + 1] - self.sizes[index])
