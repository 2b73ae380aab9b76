"""Reads a file of samples, and trusts nothing in it. No error quotes a file, since samples are user data."""

import io
import json
import math
from typing import Any, NamedTuple

from specfleet_store.samples import FORMAT, Origin, Sample

_LOGPROB_SLACK = 0.01
"""Rounding may leave a log probability this far above 0."""


class Contents(NamedTuple):
    origin: Origin
    samples: list[Sample]
    corrupt_lines: int


def read_samples(data: bytes, vocabulary: int) -> Contents | None:
    """Returns a file's sound samples, or None if its first line is not an `Origin` in a format that we know."""
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
    records = (_parse(line) for line in text if line.strip())
    origin = _origin(next(records, {}))
    if not origin:
        return None
    checked = [_sample(record, vocabulary) for record in records]
    samples = [sample for sample in checked if sample]
    return Contents(origin, samples, corrupt_lines=len(checked) - len(samples))


def _parse(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def _origin(record: dict[str, Any]) -> Origin | None:
    target = record.get("target")
    pieces = record.get("pieces")
    if record.get("format") != FORMAT or not isinstance(target, str) or not isinstance(pieces, dict) or not pieces:
        return None
    if not all(token.isdecimal() and len(token) < 10 and isinstance(piece, str) for token, piece in pieces.items()):
        return None
    return Origin(target, pieces)


def _sample(record: dict[str, Any], vocabulary: int) -> Sample | None:
    sample = Sample(
        prompt=record.get("prompt", []),
        reply=record.get("reply", []),
        temperature=record.get("temperature", 0),
        top_ids=record.get("top_ids"),
        top_logprobs=record.get("top_logprobs"),
        seed=record.get("seed"),
        choice=record.get("choice", 0),
        top_p=record.get("top_p", 1),
        top_k=record.get("top_k", 0),
    )
    has_text = all(tokens and _are_ids(tokens, vocabulary) for tokens in (sample.prompt, sample.reply))
    if not has_text or not _has_sound_sampling(sample):
        return None
    if sample.top_ids is None and sample.top_logprobs is None:
        return sample
    return sample if _has_sound_top(sample, vocabulary) else None


def _has_sound_sampling(sample: Sample) -> bool:
    integers = (0 if sample.seed is None else sample.seed, sample.choice, sample.top_k)
    if not all(type(value) is int and -(2**63) <= value < 2**63 for value in integers):
        return False
    return _is_within(sample.temperature, 0, 1000) and _is_within(sample.top_p, 0, 1)


def _has_sound_top(sample: Sample, vocabulary: int) -> bool:
    if not isinstance(sample.top_ids, list) or not isinstance(sample.top_logprobs, list):
        return False
    if not len(sample.top_ids) == len(sample.top_logprobs) == len(sample.reply):
        return False
    return all(
        _are_ids(ids, vocabulary) and _are_logprobs(logprobs) and len(set(ids)) == len(ids) == len(logprobs)
        for ids, logprobs in zip(sample.top_ids, sample.top_logprobs, strict=True)
    )


def _are_ids(tokens: object, vocabulary: int) -> bool:
    return isinstance(tokens, list) and all(type(token) is int and 0 <= token < vocabulary for token in tokens)


def _are_logprobs(values: object) -> bool:
    return isinstance(values, list) and all(
        value == -math.inf or _is_within(value, -1e38, _LOGPROB_SLACK) for value in values
    )


def _is_within(value: Any, lowest: float, highest: float) -> bool:
    """False for NaN, and for what is not a number."""
    return type(value) in (int, float) and lowest <= value <= highest
