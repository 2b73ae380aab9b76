"""The proposer that repeats text: from the request itself, or from recent outputs with the same salt.

Tokens are kept as the characters of a string, so that `str.rfind` does the searching.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from specfleet_api.policy import K_LIMIT
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration, Features, Rate, log_odds
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.speculation.tree import Tree

STORE_TOKENS = 1 << 15
_LONGEST_MATCH = 24
_BORDER = chr(0x10FFFF)
"""Stands between stored outputs. No token has this id."""
_WEIGHTS = (-0.7, 1.0, 1.6, 0.9, 0.3, 0.0)
"""Where calibration starts: fitted to SmolLM2-1.7B."""


class Match(NamedTuple):
    token: int
    features: Features


@dataclass
class _State:
    rate: Rate
    stored: str
    """The outputs that this request may use, as they stood when it began."""
    text: str = ""
    tree: Tree | None = None
    matches: dict[int, Match | None] = field(default_factory=dict)
    """This step's, for each node that has been looked up."""


class OutputStore:
    """The latest outputs, up to `STORE_TOKENS` in all. A request sees only those made under its own salt."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._order: deque[tuple[str, int]] = deque()
        self.tokens = 0

    def read(self, salt: str) -> str:
        return self._texts.get(salt, "")

    def add(self, salt: str, text: str) -> None:
        text = text[1 - STORE_TOKENS :] + _BORDER
        self._texts[salt] = self.read(salt) + text
        self._order.append((salt, len(text)))
        self.tokens += len(text)
        while self.tokens > STORE_TOKENS:
            salt, size = self._order.popleft()
            self.tokens -= size
            if rest := self._texts.pop(salt)[size:]:
                self._texts[salt] = rest


class NgramProposer:
    def __init__(self) -> None:
        self.store, self.calibration = OutputStore(), Calibration(_WEIGHTS)
        self.enabled, self._rate = False, Rate(0.5, 200)
        self._states: dict[Sequence, _State] = {}

    def propose(self, sizer: Sizer) -> bool:
        added = False
        for sequence, tree in sizer.trees.items() if self.enabled and sizer.floor < 1 else ():
            state = self._state(sequence)
            if state.tree is not tree:
                state.tree, state.matches = tree, {}
                state.text += "".join(map(chr, sequence.tokens[len(state.text) :]))
            deepest = min(sequence.max_depth, K_LIMIT)
            for node, probability in enumerate(
                tree.probabilities
            ):  # it grows meanwhile, so a match is followed to its end
                if node not in state.matches and probability > sizer.floor and tree.depths[node] < deepest:
                    match = state.matches[node] = _find(state, tree, node)
                    if match and match.token not in tree.children[node]:
                        tree.add(node, match.token, self.calibration.probabilities([match.features])[0])
                        added = True
        return added

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        state = self._states.get(sequence)
        if not state or not state.tree:
            return
        for node, token in zip(state.tree.follow(tokens), tokens, strict=False):
            if match := state.matches.get(node):
                self.calibration.learn([match.features], [match.token == token])
                state.rate.add(match.token == token)
        state.tree = None

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        if self.enabled and sequence.output_tokens:
            start = max(0, sequence.prompt_tokens - _LONGEST_MATCH)  # what led to the output finds its beginning
            self.store.add(sequence.cache_salt, "".join(map(chr, sequence.tokens[start:])))

    def _state(self, sequence: Sequence) -> _State:
        if sequence not in self._states:
            self._states[sequence] = _State(Rate(self._rate, 16), self.store.read(sequence.cache_salt))
        return self._states[sequence]


def _find(state: _State, tree: Tree, node: int) -> Match | None:
    """What followed the longest earlier occurrence of the text's end. The request's own text wins a tie."""
    text = state.text + "".join(map(chr, tree.path(node)))
    source, (length, end) = text, _longest(text, text, 0)
    stored_length, stored_end = _longest(state.stored, text, max(length, 1))
    if stored_end and state.stored[stored_end] != _BORDER:
        source, length, end = state.stored, stored_length, stored_end
    if not end:
        return None
    seen = max(1, source.count(text[-length:], 0, len(source) - 1))
    agreeing = source.count(text[-length:] + source[end])
    features = (
        1.0,
        math.log(length),
        math.log(max(1, agreeing) / seen),
        math.log(max(1, agreeing)),
        log_odds(state.rate.value),
        float(source is not text),
    )
    return Match(ord(source[end]), features)


def _longest(source: str, text: str, longer_than: int) -> tuple[int, int]:
    """The length and the end of the latest longest match that has a next token. The end is 0 if there is none."""
    length, end, limit = longer_than, 0, len(source) - 1
    while length < min(_LONGEST_MATCH, len(text)) and (start := source.rfind(text[-length - 1 :], 0, limit)) >= 0:
        length += 1
        end = limit = start + length
        while length < min(_LONGEST_MATCH, len(text), end) and source[end - length - 1] == text[-length - 1]:
            length += 1
    return length, end
