"""Measures what an engine's KV settings cost in quality on a text, through the engine's ordinary step."""

import math
import random
import uuid
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch

from specfleet_api.generation import Request, Sampling
from specfleet_api.policy import Mode, Policy
from specfleet_engine.core.engine import Engine
from specfleet_engine.kv.eviction_policies import Positions, SlidingWindow, TokenScores
from specfleet_engine.sampling.logits_processor import LogitsProcessor
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposer import Proposer
from specfleet_engine.speculation.sizing import Sizer

FREE_TOKENS = 48
"""How many tokens are generated freely after each window of text, to measure acceptance."""
SPARE_TOKENS = 128
"""The room needed beyond a window: for those tokens, or for a needle with its question and answer."""
_CHAIN_TOKENS = 15
_NEEDLE = " The secret number is {}. "
_QUESTION = "\n\nQuestion: What is the secret number?\nAnswer: The secret number is"
_ANSWER_TOKENS = 10


class RandomEviction(SlidingWindow):
    """Evicts tokens at random. It is the baseline that a policy has to beat."""

    def score(self, positions: Positions, keep: int) -> TokenScores:
        return np.random.default_rng(positions[-1]).random(len(positions))


@dataclass
class Quality:
    """What was measured with one setting."""

    losses: list[float] = field(default_factory=list)
    """The cross-entropy of each scored token, in nats."""
    top_tokens: list[int] = field(default_factory=list)
    """The model's likeliest token at each scored position."""
    acceptance: float | None = None
    found: list[bool] = field(default_factory=list)
    """Whether each needle was found."""

    @property
    def perplexity(self) -> float:
        return math.exp(fmean(self.losses))

    def agreement(self, other: "Quality") -> float:
        """The share of positions at which both have the same likeliest token."""
        return fmean(ours == theirs for ours, theirs in zip(self.top_tokens, other.top_tokens, strict=True))


class _TeacherForcing(LogitsProcessor):
    """Scores the text's next token at each row, then forces the target to sample it."""

    def __init__(self, sequence: Sequence, text: list[int], quality: Quality) -> None:
        super().__init__(sequence.sampling, [], [], None)
        self._sequence = sequence
        self._text = text
        self._quality = quality
        self.hook = self._force

    def _force(self, paths: list[tuple[int, ...]], rows: torch.Tensor) -> None:
        tokens = [self._text[len(self._sequence.tokens) + len(path)] for path in paths]
        each_row = torch.arange(len(rows))
        logprobs = rows.float().log_softmax(1)
        self._quality.losses += (-logprobs[each_row, tokens]).tolist()
        self._quality.top_tokens += logprobs.argmax(dim=1).tolist()
        rows.zero_()
        rows[each_row, tokens] = 1


class _TextProposer(Proposer):
    """Proposes the text's next tokens as a chain, so that one step scores many."""

    def __init__(self, text: list[int]) -> None:
        self._text = text

    def propose(self, sizer: Sizer) -> bool:
        for root in sizer.speculating:
            node = root
            for token in self._text[len(sizer.sequences[root].tokens) : -1][:_CHAIN_TOKENS]:
                node = sizer.forest.add(node, token, 1)
        return False  # no other proposer needs another turn


def measure(engine: Engine, windows: list[list[int]], context: int, needles: int) -> Quality:
    """Measures perplexity, acceptance and retrieval. Each window's first `context` tokens are a prompt."""
    quality = Quality()
    stats = engine.stats
    hits_before = stats.hits
    trials_before = stats.trials
    engine.set_policy(Policy(Mode.FIXED, Policy.k))
    for window in windows:
        sequence = _start(engine, window[:context], len(window) - context + FREE_TOKENS)
        _score(engine, sequence, window, quality)
        while engine.busy and engine.speculator.draft:
            engine.step()
        engine.abort(sequence.id)
    if stats.trials > trials_before:
        quality.acceptance = (stats.hits - hits_before) / (stats.trials - trials_before)
    engine.set_policy(Policy(Mode.ADAPTIVE, 0))
    haystack = windows[0][:context]
    quality.found = [_finds_needle(engine, haystack, (index + 0.5) / needles) for index in range(needles)]
    return quality


def _start(engine: Engine, prompt: list[int], max_tokens: int) -> Sequence:
    evictor = engine.scheduler.evictor
    # A policy that observes every token must not be spared any by the prefix cache.
    salt = uuid.uuid4().hex if evictor and evictor.window is None else ""
    sampling = Sampling(0, max_tokens=max_tokens, ignore_eos=True)
    sequence = engine.prepare(Request("quality", tuple(prompt), sampling, cache_salt=salt))
    engine.add(sequence)
    return sequence


def _score(engine: Engine, sequence: Sequence, text: list[int], quality: Quality) -> None:
    """Decodes until the sequence holds the whole text."""
    proposers = engine.speculator.proposers
    engine.speculator.proposers = [_TextProposer(text)]
    sequence.logits_processor = _TeacherForcing(sequence, text, quality)
    try:
        while len(sequence.tokens) < len(text):
            engine.step()
    finally:
        engine.speculator.proposers = proposers
        sequence.logits_processor = None


def _finds_needle(engine: Engine, haystack: list[int], depth: float) -> bool:
    """Hides a number at this share of the haystack's length, and asks for it at the end."""
    tokenizer = engine.tokenizer
    number = random.Random(depth).randrange(10**5, 10**6)
    cut = int(depth * len(haystack))
    before = tokenizer.decode(haystack[:cut], skip_special=True)
    after = tokenizer.decode(haystack[cut:])
    sequence = _start(engine, tokenizer.encode(before + _NEEDLE.format(number) + after + _QUESTION), _ANSWER_TOKENS)
    while engine.busy:
        engine.step()
    return str(number) in tokenizer.decode(sequence.tokens[sequence.prompt_tokens :])
