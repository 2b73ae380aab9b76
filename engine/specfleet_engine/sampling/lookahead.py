"""Splits a pattern that begins by looking ahead, which llguidance cannot do, into patterns that must all match."""

import re

_NEGATIONS = {
    r"(?!\.)": r"(?:[^.]|$)",
    r"(?!.*\.\.)": r"(?:[^.]|\.[^.])*\.?$",
    r"(?!^[-+.]*$)": r"[-+.]*[^-+.]",
}
"""The negative look-aheads in zod's e-mail addresses and pydantic's decimals, and what they leave."""
_PARENTHESES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|[()]", re.DOTALL)
"""Also matches escapes and classes, in which a parenthesis is only a character."""


def split_lookaheads(pattern: str) -> list[str]:
    """Returns patterns such that a text which matches them all matches this one. It may be only the pattern itself."""
    parts = []
    start = 1
    while pattern.startswith("^") and pattern.startswith(("(?=", "(?!"), start):
        end = _group_end(pattern, start)
        group = pattern[start:end]
        ahead = f"(?:{group[3:]}" if group.startswith("(?=") else _NEGATIONS.get(group)
        if ahead is None:
            return [pattern]
        parts.append(f"^{ahead}")
        start = end
    return [*parts, f"^{pattern[start:]}"] if parts else [pattern]


def _group_end(pattern: str, start: int) -> int:
    depth = 0
    for match in _PARENTHESES.finditer(pattern, start):
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if not depth:
            return match.end()
    return len(pattern)
