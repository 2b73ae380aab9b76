"""The files of samples: their names, their format, and the limits on their age and size.

A file is JSON lines. The first is an `Origin`, and each further one a `Sample`.
"""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specfleet_store.store import Store

SAMPLES = "samples"
DISCARD = "discard"
"""Beside the samples' folder, a file that changes just before they are all discarded."""
FORMAT = 1
_KEY = re.compile(rf"{SAMPLES}/(\d{{13}})-[0-9a-f]{{8}}-(\d+)\.jsonl(\.[0-9a-f]{{8}}\.part)?")
_PIECES = 32


@dataclass(frozen=True)
class Origin:
    """The model that gave a file's replies."""

    target: str
    pieces: dict[str, str]
    """The vocabulary's entry for a few token ids, by which a trainer knows that its draft has the same tokenizer."""

    @classmethod
    def of(cls, target: str, vocabulary_size: int, piece: Callable[[int], str]) -> "Origin":
        """The ids spread over the lower nine tenths of the vocabulary, since models differ in their added tokens."""
        ids = (int(0.9 * vocabulary_size * (index + 1) / _PIECES) for index in range(_PIECES))
        return cls(target, {str(token): piece(token) for token in ids})


@dataclass(frozen=True, repr=False)  # a sample must not reach a log
class Sample:
    """One finished reply, as token ids."""

    prompt: Sequence[int]
    reply: Sequence[int]
    temperature: float = 0
    top_ids: Sequence[Sequence[int]] | None = None
    """For each token of a greedy reply, the target's likeliest tokens, best first. A row may be empty."""
    top_logprobs: Sequence[Sequence[float]] | None = None
    """Their log probabilities at temperature 1."""
    seed: int | None = None
    """Of a sampled reply, from an engine whose draft shares the target's noise. The next fields complete its draws."""
    choice: int = 0
    top_p: float = 1
    top_k: int = 0


class SampleFile(NamedTuple):
    key: str
    size_bytes: int
    captured_at: float
    """When its first sample was taken, in seconds since the epoch."""
    reply_tokens: int
    complete: bool
    """False for what a writer is still writing, or left behind when it was killed."""


def write_samples(store: Store, origin: Origin, samples: Sequence[Sample], captured_at: float) -> SampleFile:
    """Writes one new file."""
    records = [{"format": FORMAT} | vars(origin), *map(vars, samples)]
    data = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
    tokens = sum(len(sample.reply) for sample in samples)
    key = f"{SAMPLES}/{int(captured_at * 1000):013d}-{secrets.token_hex(4)}-{tokens}.jsonl"
    store.write(key, data)
    return SampleFile(key, len(data), captured_at, tokens, complete=True)


def sample_files(store: Store) -> list[SampleFile]:
    """The files that `write_samples` has made, oldest first. No other file is ever read or deleted."""
    matches = ((entry, _KEY.fullmatch(entry.key)) for entry in store.entries(SAMPLES))
    return [
        SampleFile(entry.key, entry.size_bytes, int(match[1]) / 1000, int(match[2]), complete=not match[3])
        for entry, match in matches
        if match
    ]


def prune_samples(store: Store, *, retention_s: float, max_bytes: int, now: float) -> list[SampleFile]:
    """Deletes the files that have expired, and the oldest of those that pass the size. Returns the rest."""
    files = sample_files(store)
    total_bytes = sum(file.size_bytes for file in files)
    dropped = 0
    for file in files:
        if total_bytes <= max_bytes and now - file.captured_at < retention_s:
            break
        total_bytes -= file.size_bytes
        dropped += 1
    store.delete(file.key for file in files[:dropped])
    return files[dropped:]
