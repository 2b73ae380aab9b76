"""Byte sizes, written as Kubernetes writes them."""

import re
from decimal import Decimal

_UNITS = {"": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}


def parse_bytes(text: str) -> int:
    """`2Gi`, `1.5G`, `512MiB` or a plain count, as bytes."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]i?)?b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512Mi or 2Gi")
    return int(Decimal(match[1]) * _UNITS[match[2] or ""])


def format_bytes(count: float) -> str:
    """A size in the largest binary unit that it fills, such as `1.5Gi`."""
    for unit in ("Ti", "Gi", "Mi", "Ki"):
        if count >= _UNITS[unit.lower()]:
            return f"{count / _UNITS[unit.lower()]:.4g}{unit}"
    return f"{count:.0f} bytes"
