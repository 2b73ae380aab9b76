"""The target's likeliest tokens at each position of a reply that is being captured."""

from array import array

import numpy as np

from specfleet_engine.kernels.forward_batch import TopK

TOP_TOKENS = 8
_LEAST_PROBABILITY = 1e-30
"""Stands in for one that has underflowed, since JSON has no infinity."""
_DECIMALS = 3


class TopTokens:
    """Keeps the runners-up that the sampler finds along with each token.

    They are the target's own only in greedy decoding without a logits processor. Otherwise the sampler ranks scores
    that are noisy or edited.
    """

    def __init__(self, first: int) -> None:
        """The reply's tokens before position `first` came from an earlier run."""
        self._first = first
        self._tokens = array("I")  # [positions * TOP_TOKENS]
        self._probabilities = array("f")  # [positions * TOP_TOKENS]

    def record(self, position: int, rows: list[TopK]) -> None:
        """Sets the rows from this position of the reply on, in place of those of a step that was not committed."""
        start = (position - self._first) * TOP_TOKENS
        del self._tokens[start:]
        del self._probabilities[start:]
        for row in rows:
            self._tokens.extend(row.tokens)
            self._probabilities.extend(row.probabilities)

    def rows(self, reply_tokens: int) -> tuple[list[list[int]], list[list[float]]]:
        """The tokens and their log probabilities, a row for each position. Those of an earlier run are empty."""
        end = (reply_tokens - self._first) * TOP_TOKENS
        tokens = np.array(self._tokens[:end]).reshape(-1, TOP_TOKENS)
        probabilities = np.array(self._probabilities[:end], np.float64).reshape(-1, TOP_TOKENS)
        logprobs = np.log(probabilities.clip(min=_LEAST_PROBABILITY)).round(_DECIMALS)
        return [[]] * self._first + tokens.tolist(), [[]] * self._first + logprobs.tolist()
