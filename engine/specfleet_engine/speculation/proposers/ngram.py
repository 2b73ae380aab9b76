"""N-gram lookup: the proposer that repeats earlier text, from the request itself or from recent outputs.

Each token is kept as one character of a string, so that `str.rfind` does the searching.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from specfleet_api.policy import K_LIMIT, Mode, Policy
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration, Features, MovingAverage, log_odds
from specfleet_engine.speculation.proposer import Emitted, Proposer
from specfleet_engine.speculation.proposers.output_store import MAX_NGRAM, NEXT, OutputStore
from specfleet_engine.speculation.sizing import Sizer

_INITIAL_WEIGHTS = (-0.7, 1.0, 1.6, 0.9, 0.3, 0.0)
"""The calibration's weights for the features in `_find_match`, fitted to SmolLM2-1.7B."""
_ALLOWANCE_TOKENS = 0.005
"""What a sequence's searches may cost in each step without any gain. It is that share of the step's time."""
_MAX_CREDIT_TOKENS = 1
_INITIAL_CREDIT_TOKENS = 0.05
_INITIAL_SEARCH_S = 5e-6
_STORE_S_PER_TOKEN = 1e-6
_MAX_STORE_SHARE = 0.02
"""Indexing outputs may take this share of the time. An engine that makes tokens faster stores only some outputs."""


class _Match(NamedTuple):
    """The token that followed an earlier occurrence of the text's end."""

    token: int
    features: Features


@dataclass(slots=True)
class _SequenceState:
    acceptance: MovingAverage
    store_key: str
    updated_step: int
    credit_tokens: float = _INITIAL_CREDIT_TOKENS
    """What its matches were expected to gain, less what its searches cost, as of `updated_step`."""
    text: str = ""
    """Its own known tokens."""


class NgramProposer(Proposer):
    """Under each likely node, adds the token that followed the longest earlier occurrence of the text up to there.

    A search takes time that the whole batch waits for. So it is priced like a node, and a sequence whose searches do
    not pay gets one only as often as a small allowance covers.
    """

    def __init__(self, clock: Callable[[], float], defer: Callable[[Callable[[], None]], None]) -> None:
        """`defer` puts off work that no step waits for."""
        self.store = OutputStore()
        self._clock = clock
        self._defer = defer
        self._enabled = False
        self._calibration = Calibration(_INITIAL_WEIGHTS)
        self._overall_acceptance = MovingAverage(prior=0.5, window=200)
        self._search_s = MovingAverage(prior=_INITIAL_SEARCH_S, window=100)
        self._states: dict[Sequence, _SequenceState] = {}
        self._stored_share = 1.0
        self._store_credit = 0.0
        self._step = 0
        self._forest: DraftForest | None = None
        self._searching: dict[int, _SequenceState] = {}
        """By their roots, the sequences that get searches in this step."""
        self._matches: dict[int, _Match | None] = {}
        """For each node of this step's forest that has been looked up."""

    def set_policy(self, policy: Policy) -> None:
        self._enabled = policy.lookup and policy.mode == Mode.ADAPTIVE

    def propose(self, sizer: Sizer) -> bool:
        if not self._enabled:
            return False
        self._stored_share = min(1, _MAX_STORE_SHARE / (_STORE_S_PER_TOKEN * sizer.tokens_per_s))
        if not sizer.has_room:
            return False
        forest = sizer.forest
        if self._forest is not forest:
            self._begin_step(sizer)
        if not self._searching:
            return False
        size = len(forest)
        searches = len(self._matches)
        started_at = self._clock()
        price_tokens = sizer.tokens_per_s * self._search_s.value
        likely = (forest.probabilities > sizer.min_probability).nonzero()[0]
        for node, root in zip(likely.tolist(), forest.owners[likely].tolist(), strict=True):
            state = self._searching.get(root)
            if state and state.credit_tokens > 0 and node not in self._matches:
                self._follow(sizer, state, node, min(sizer.state.max_depths.item(root), K_LIMIT), price_tokens)
        searches = len(self._matches) - searches
        if searches:  # a stall of the machine says little about the next search
            self._search_s.add(min(self._clock() - started_at, 4 * searches * self._search_s.value), searches)
        return len(forest) > size

    def accept(self, emitted: Emitted) -> None:
        if self._forest is emitted.forest and self._matches:
            for node, token in zip(emitted.nodes.tolist(), emitted.tokens.tolist(), strict=True):
                match = self._matches.get(node)
                if match:
                    self._calibration.learn(match.features, match.token == token)
                    self._searching[emitted.forest.owners.item(node)].acceptance.add(match.token == token)
                    self._overall_acceptance.add(match.token == token)
        self._forest = None
        self._searching = {}

    def forget(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)
        if self._enabled and sequence.output_tokens:
            self._store_credit += self._stored_share
        if self._store_credit >= 1:
            self._store_credit -= 1
            # The prompt's end is stored too, so that a similar prompt finds the output's beginning.
            start = max(0, sequence.prompt_tokens - MAX_NGRAM)
            tokens = sequence.tokens[start:]
            self._defer(lambda: self.store.add(store_key(sequence), _as_text(tokens)))

    def _begin_step(self, sizer: Sizer) -> None:
        """Chooses the sequences that are in credit."""
        self._step += 1
        self._forest = sizer.forest
        self._matches = {}
        self._searching = {}
        for root in sizer.speculating:
            sequence = sizer.sequences[root]
            state = self._states.get(sequence) or self._new_state(sequence)
            credit_tokens = state.credit_tokens + _ALLOWANCE_TOKENS * (self._step - state.updated_step)
            if credit_tokens > 0:
                state.credit_tokens = min(credit_tokens, _MAX_CREDIT_TOKENS)
                state.updated_step = self._step
                state.text += _as_text(sequence.tokens[len(state.text) :])
                self._searching[root] = state

    def _new_state(self, sequence: Sequence) -> _SequenceState:
        state = _SequenceState(MovingAverage(prior=0.5, window=16), store_key(sequence), self._step)
        self._states[sequence] = state
        return state

    def _follow(self, sizer: Sizer, state: _SequenceState, node: int, max_depth: int, price_tokens: float) -> None:
        """Looks up a node, and then each match in turn, for as long as they are likely and the credit lasts."""
        forest = sizer.forest
        path = _as_text(forest.path_tokens(node))
        acceptance = state.acceptance.value_given(self._overall_acceptance.value)
        while state.credit_tokens > 0 and len(path) < max_depth:
            state.credit_tokens -= price_tokens
            match = self._find_match(state, state.text + path, acceptance)
            self._matches[node] = match
            if not match or forest.child(node, match.token):
                return
            node = forest.add(node, match.token, self._calibration.probability(match.features))
            gain_tokens = forest.probabilities.item(node) - sizer.min_probability
            if gain_tokens <= 0:
                return
            state.credit_tokens += gain_tokens
            path += chr(match.token)

    def _find_match(self, state: _SequenceState, text: str, acceptance: float) -> _Match | None:
        """What followed the longest earlier occurrence of the end of `text`. The request's own text wins a tie."""
        source = text
        suffix = text[-MAX_NGRAM:]
        length, end = _longest_suffix_match(text, suffix, longer_than=0)
        ngram = suffix[-length:]
        stored = self.store.occurrences(state.store_key, suffix[-2:])
        stored_length, stored_end = _longest_suffix_match(stored, suffix + NEXT, longer_than=max(length, 1) + 1)
        if stored_end:
            source = stored
            length = stored_length - 1
            end = stored_end
            ngram = suffix[-length:] + NEXT
        if not end:
            return None
        occurrences = max(1, source.count(ngram, 0, len(source) - 1))
        agreeing = max(1, source.count(ngram + source[end]))  # the occurrences that the same token follows
        features = (
            1.0,
            math.log(length),
            math.log(agreeing / occurrences),
            math.log(agreeing),
            log_odds(acceptance),
            float(source is not text),
        )
        return _Match(ord(source[end]), features)


def store_key(sequence: Sequence) -> str:
    return sequence.scope.private_key("ngram")


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _longest_suffix_match(source: str, text: str, longer_than: int) -> tuple[int, int]:
    """Finds the longest end of `text` that occurs in `source` with a token after it, at its latest occurrence.

    Returns its length, and the index of that next token. The index is 0 if no match is `longer_than` the given length.
    """
    max_length = len(text)
    length = longer_than
    end = 0
    search_end = len(source) - 1
    while length < max_length:
        start = source.rfind(text[-length - 1 :], 0, search_end)
        if start < 0:
            break
        length += 1
        end = start + length
        search_end = end  # a longer match can only be an earlier one
        while length < min(max_length, end) and source[end - length - 1] == text[-length - 1]:
            length += 1
    return length, end
