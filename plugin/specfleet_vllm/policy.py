"""The settings that change while vLLM serves. The JSON is that of `specfleet_api.policy`, which the image lacks."""

import json
import math
from dataclasses import dataclass
from enum import StrEnum

K_LIMIT = 32
"""No policy may ask for a deeper draft than this."""


class Mode(StrEnum):
    """How long each step's draft is: the best length up to K, always K, or nothing."""

    ADAPTIVE = "adaptive"
    FIXED = "fixed"
    DISABLED = "disabled"


@dataclass(frozen=True)
class Policy:
    """How vLLM speculates. `k == 0` is fallback."""

    mode: Mode = Mode.ADAPTIVE
    k: int = K_LIMIT
    probe: bool = False
    """In fallback, try the draft now and then, so that its acceptance is still measured."""
    lookup: bool = True
    """In adaptive mode, whether n-grams draft, if they are vLLM's method. K does not limit them."""
    max_bits_per_byte: float = 0
    """A server whose target scores above this does not begin to serve. 0 means that there is no limit."""

    def __post_init__(self) -> None:
        if type(self.k) is not int or not 0 <= self.k <= K_LIMIT:
            raise ValueError(f"k must be a whole number from 0 to {K_LIMIT}, not {self.k!r:.40}")
        if {type(self.probe), type(self.lookup)} != {bool}:
            raise ValueError("probe and lookup must be true or false, without quotes")
        limit = self.max_bits_per_byte
        if type(limit) not in (int, float) or not 0 <= limit < math.inf:
            raise ValueError(f"max_bits_per_byte must be a number, or 0 for no limit, not {limit!r:.40}")

    @classmethod
    def from_json(cls, text: str | bytes) -> "Policy":
        """Unknown keys are ignored, so that an older pod can serve under a newer operator. Raises ValueError."""
        try:
            fields = json.loads(text)
            optional = {name: fields[name] for name in ("probe", "lookup", "max_bits_per_byte") if name in fields}
            return cls(Mode(fields["mode"].lower()), fields["k"], **optional)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            example = '{"mode": "adaptive", "k": 4}'
            raise ValueError(f"{text!r:.200} is not a policy such as {example}: {error}") from error

    def max_length(self, largest_k: int, *, ngram: bool) -> int:
        """The longest draft that this policy allows on a server that was started with room for `largest_k`."""
        if ngram and self.mode is Mode.ADAPTIVE:
            return largest_k if self.lookup else 0
        return 0 if self.mode is Mode.DISABLED else min(self.k, largest_k)
