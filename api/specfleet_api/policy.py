"""The settings that change while an engine serves."""

import json
import math
from dataclasses import asdict, dataclass
from enum import StrEnum

K_LIMIT = 32
"""No setting may ask for a deeper draft than this."""

WORST_BITS_PER_BYTE = 100.0
"""No target scores above this. One that gives NaN scores this."""

POLICY_ENV = "SPECFLEET_POLICY"
"""Holds `Policy.to_json()`. A pod reads it from its ConfigMap, and it overrides the flags of its fields."""

_AMOUNTS = ("time_per_output_token_s", "max_bits_per_byte")
"""The fields for which 0 means none, and is left out of the JSON."""


class Mode(StrEnum):
    """How an engine drafts: trees where they pay, always a chain of K, or not at all."""

    ADAPTIVE = "adaptive"
    FIXED = "fixed"
    DISABLED = "disabled"


@dataclass(frozen=True)
class Policy:
    """How an engine speculates. `k == 0` is fallback: the draft model does not run and holds no KV."""

    mode: Mode = Mode.ADAPTIVE
    k: int = 4
    probe: bool = False
    """In fallback, try the draft now and then, so that its acceptance is still measured."""
    lookup: bool = True
    """In adaptive mode, also draft by n-gram lookup in earlier text. It goes on in fallback."""
    time_per_output_token_s: float = 0
    """In adaptive mode, the objective past which no request's drafts may push another. 0 means that there is none."""
    max_bits_per_byte: float = 0
    """A replica whose target scores above this does not begin to serve. 0 means that there is no limit."""

    def __post_init__(self) -> None:
        if isinstance(self.k, bool) or not isinstance(self.k, int) or not 0 <= self.k <= K_LIMIT:
            raise ValueError(f"k must be a whole number from 0 to {K_LIMIT}, not {self.k!r}")
        objective_s = self.time_per_output_token_s
        if not _is_amount(objective_s):
            raise ValueError(f"time_per_output_token_s must be a number of seconds, or 0 for none, not {objective_s!r}")
        if not _is_amount(self.max_bits_per_byte):
            raise ValueError(f"max_bits_per_byte must be a number, or 0 for no limit, not {self.max_bits_per_byte!r}")

    def admits(self, bits_per_byte: float | None) -> bool:
        """Whether a replica with this score may begin to serve. None is a target that cannot be scored."""
        return bits_per_byte is None or not self.max_bits_per_byte or bits_per_byte <= self.max_bits_per_byte

    def to_json(self) -> str:
        data = asdict(self)
        for name in _AMOUNTS:
            if not data[name]:
                del data[name]
        return json.dumps(data, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> "Policy":
        """Unknown keys are ignored, so that an older engine can start under a newer operator."""
        try:
            data = json.loads(text)
            switches = {name: bool(data[name]) for name in ("probe", "lookup") if name in data}
            if any(isinstance(data[name], str) for name in switches):
                raise ValueError("write true or false without quotes")
            amounts = {name: data.get(name, 0) for name in _AMOUNTS}
            return cls(Mode(data["mode"].lower()), data["k"], **amounts, **switches)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{text!r} is not a policy such as {cls().to_json()}: {error}") from error


def _is_amount(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, int | float) and 0 <= value < math.inf
