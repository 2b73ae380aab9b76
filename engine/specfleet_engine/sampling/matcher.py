"""A reply's place in one of llguidance's grammars, and the masks that follow from it."""

import copy
import re
from collections.abc import Hashable
from dataclasses import dataclass

import llguidance
import numpy as np
from numpy.typing import NDArray

from specfleet_engine.sampling.cpu_limit import CpuLimiter
from specfleet_engine.sampling.time_budget import TimeBudget

Mask = NDArray[np.bool_]
"""[vocab_size], true for each token that is allowed."""
_OUR_GRAMMAR = re.compile(r"\Aat \d+\(\d+\): |\n +\d+ \| .*|<non-verbose/>", re.DOTALL)
"""The parts of llguidance's errors that point into the grammar which was written here, and mean nothing to a client."""


@dataclass
class MaskLimit:
    """The CPU time for one mask. Within llguidance's own limits, that of an ambiguous grammar can take minutes."""

    limiter: CpuLimiter
    cpu_s: float
    owner: Hashable
    """What the limiter knows the grammar by."""
    is_exceeded: bool = False
    """That mask may still be at work, and holds the lexer. So no copy of the matcher is used again."""


class Matcher:
    """llguidance's matcher. All copies of one share its lexer and its limits, and fail together for good."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int, limit: MaskLimit | None) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._limit = limit

    def copy(self) -> "Matcher":
        other = copy.copy(self)
        if not self._is_over_limit:
            other._matcher = self._matcher.deep_copy()
        return other

    @property
    def error(self) -> str:
        """Why it has failed, or "" if it has not."""
        if self._limit and self._limit.is_exceeded:
            return f"one token takes over {self._limit.cpu_s} s, as in an ambiguous grammar"
        error = " ".join(_OUR_GRAMMAR.sub("", self._matcher.get_error()).split())
        return error.replace("NoExtensionBias", "no text can meet it")[:300]

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def consume(self, token: int) -> bool:
        """Advances by a token, and returns whether it could."""
        return not self._is_over_limit and self._matcher.consume_token(token)

    def mask(self, budget: TimeBudget) -> Mask | None:
        """Returns None if the grammar is complete or has failed. `budget` is charged for work on another thread."""
        if self._is_over_limit or self._matcher.is_stopped():
            return None
        bits = self._limited_bits(self._limit, budget) if self._limit else self._matcher.compute_bitmask()
        if bits is None or self._matcher.is_error():
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._vocab_size, bitorder="little").view(np.bool_)

    def mask_after(self, path: tuple[int, ...], budget: TimeBudget) -> Mask | None:
        """Like `mask`, but after further tokens, which it does not keep."""
        if self._is_over_limit:
            return None
        consumed = self._matcher.try_consume_tokens(list(path))
        mask = self.mask(budget) if consumed == len(path) else None
        if consumed and not self._is_over_limit:
            self._matcher.rollback(consumed)
        return mask

    @property
    def _is_over_limit(self) -> bool:
        return self._limit is not None and self._limit.is_exceeded

    def _limited_bits(self, limit: MaskLimit, budget: TimeBudget) -> bytes | None:
        outcome = limit.limiter.run(self._matcher.compute_bitmask, limit.cpu_s, limit.owner)
        budget.charge(outcome.cpu_s)
        limit.is_exceeded = outcome.result is None
        return outcome.result
