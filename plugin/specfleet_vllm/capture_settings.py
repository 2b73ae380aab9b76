"""Reads the capture flags, which are written as for the bundled engine."""

import re
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from decimal import Decimal

from specfleet_vllm.failures import StartupError

_DEFAULTS = {"capture_ratio": 1.0, "capture_retention": "168h", "capture_max_size": "1Gi"}
_UNITS_S = {"h": 3600, "m": 60, "s": 1}


@dataclass(frozen=True)
class CaptureSettings:
    location: str
    """A folder, or an `s3://` URL."""
    ratio: float
    retention_s: int
    max_bytes: int


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--capture", help="Sample finished replies into this folder or s3:// URL.")
    parser.add_argument("--capture-ratio", type=float, help="The share of requests that are sampled.")
    parser.add_argument("--capture-retention", help="How long a sample is kept.")
    parser.add_argument("--capture-max-size", help="The most that samples may take up.")
    parser.add_argument("--learned-draft", help="Serve this version from the --capture store in place of the draft.")
    parser.set_defaults(**_DEFAULTS)


def read(args: Namespace) -> CaptureSettings | None:
    """Returns None without `--capture`. Raises `StartupError` for a bad value."""
    if not args.capture:
        for name, default in (_DEFAULTS | {"learned_draft": None}).items():
            if getattr(args, name) != default:
                raise StartupError(f"--{name.replace('_', '-')} needs a folder or URL in --capture")
        return None
    if "://" in args.capture and not re.match(r"s3://[^/]", args.capture):
        raise StartupError(f"--capture must be a folder or s3://BUCKET/PREFIX, not {args.capture!r}")
    if not 0 <= args.capture_ratio <= 1:
        raise StartupError(f"--capture-ratio must be from 0 to 1, not {args.capture_ratio}")
    retention_s = _seconds(args.capture_retention)
    if not retention_s:
        raise StartupError(f"--capture-retention must be above zero, like 30m or 168h, not {args.capture_retention!r}")
    max_bytes = _bytes(args.capture_max_size)
    if not max_bytes:
        raise StartupError(f"--capture-max-size must be above zero, like 512Mi or 2Gi, not {args.capture_max_size!r}")
    return CaptureSettings(args.capture, args.capture_ratio, retention_s, max_bytes)


def _seconds(duration: str) -> int | None:
    if not re.fullmatch(r"([0-9]{1,9}[hms])+", duration):
        return None
    return sum(int(count) * _UNITS_S[unit] for count, unit in re.findall(r"([0-9]+)([hms])", duration))


def _bytes(size: str) -> int | None:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", size.strip().lower())
    if not match:
        return None
    count, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(count) * (1024 if binary else 1000) ** power)
