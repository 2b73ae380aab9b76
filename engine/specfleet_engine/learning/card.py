"""The card of a learned draft: what it was trained on, and how it scored."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from specfleet_api.learning import RoundReport
from specfleet_api.settings import StartupError
from specfleet_store.drafts import CARD


@dataclass(frozen=True)
class Card(RoundReport):
    target: str
    parent: str
    """The draft that it was tuned from."""
    quantization: str
    """The format in which both were scored."""
    newest_sample_at: float
    """In seconds since the epoch. To the next round, samples up to this time are old."""
    old_tokens: int
    """The part of `trained_tokens` that was old to this round."""
    held_out_replies: int
    held_out_by_prompt: bool
    corrupt_samples: int
    corrupt_files: int
    other_target_samples: int
    steps: int
    training_s: float

    @property
    def report(self) -> RoundReport:
        return RoundReport(**{field.name: getattr(self, field.name) for field in fields(RoundReport)})

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"

    @classmethod
    def from_json(cls, data: bytes, folder: str | Path) -> "Card":
        """Passes over the fields that a later release has added."""
        try:
            record = json.loads(data)
            values = {field.name: record[field.name] for field in fields(cls)}
        except (ValueError, LookupError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise StartupError(f"{CARD} in {folder} is not a learned draft's card: {cause}") from error
        for field in fields(cls):
            if type(values[field.name]) not in ((int, float) if field.type is float else (field.type,)):
                raise StartupError(f"{CARD} in {folder} is not a learned draft's card: {field.name} has the wrong type")
        return cls(**values)
