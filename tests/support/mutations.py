"""Strategies that spoil a valid input, and so get deeper than noise would."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EDGES = (0, 1, -1, 2, 21, 257, 258, 2**31 - 1, 2**31, 2**32, 2**63, -(2**63) - 1, 10**400, 1e-300, 1e-5, 0.5, 1e308)
_WORDS = ("", " ", "\0", "\ud800", "a\r\nb", "<|end|>", "{{ 7 * 7 }}", "%s", "{", "\ufeff", "é" * 300, "auto", "tool")
_LEAVES = st.sampled_from([None, True, False, float("nan"), float("inf"), *_EDGES, *_WORDS]) | st.text(max_size=6)
_VALUES = st.recursive(
    _LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_WORDS), inner, max_size=2)
)


def seeded(examples):
    """Hypothesis settings that give the same examples on every run."""
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def mutated(draw, *samples):
    """One of these JSON values, with a few of its parts replaced or gone."""
    value = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 2))):
        places = list(_places(value))
        if places:
            holder, key = draw(st.sampled_from(places))
            if draw(st.integers(0, 5)):
                holder[key] = draw(_LEAVES | _VALUES)
            else:
                del holder[key]
    return value


@st.composite
def damaged(draw, *samples):
    """One of these byte strings, with a few stretches overwritten."""
    data = bytearray(draw(st.sampled_from(samples)))
    syntax = st.sampled_from(
        [b"", b"\n", b"\t", b'"', b"[", b"{", b": ", b"&a ", b"*a", b"!!set ", b"? ", b"\xff", b"\0"]
    )
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 8))] = draw(syntax | st.binary(max_size=4))
    return bytes(data)


def _places(value):
    """Yields the container and the key of every part of a JSON value."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from _places(value[key])
