"""What an engine's KV settings cost on a text, measured through its own scheduler, cache and eviction."""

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
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.tree import Path, Tree

FREE_TOKENS = 48
"""Generated after each window, to measure acceptance."""
SPARE_TOKENS = 128
"""Beyond a window, room for those or for a needle with its question and answer."""
_CHAIN = 15
_NEEDLE, _QUESTION = (
    " The secret number is {}. ",
    "\n\nQuestion: What is the secret number?\nAnswer: The secret number is",
)
_ANSWER_TOKENS = 10


class RandomEviction(SlidingWindow):
    """The baseline that a rule has to beat."""

    def worth(self, positions: Positions, keep: int) -> TokenScores:
        return np.random.default_rng(positions[-1]).random(len(positions))


@dataclass
class Quality:
    losses: list[float] = field(default_factory=list)
    """For each scored token, in nats."""
    favourites: list[int] = field(default_factory=list)
    """The model's likeliest token in its place."""
    acceptance: float | None = None
    found: list[bool] = field(default_factory=list)
    """For each needle."""

    @property
    def perplexity(self) -> float:
        return math.exp(fmean(self.losses))

    def agreement(self, other: "Quality") -> float:
        return fmean(ours == theirs for ours, theirs in zip(self.favourites, other.favourites, strict=True))


def measure(engine: Engine, windows: list[list[int]], context: int, needles: int) -> Quality:
    """Each window's first `context` tokens are a prompt, and the rest is scored."""
    stats, quality = engine.stats, Quality()
    hits, trials = stats.hits, stats.trials
    engine.set_policy(Policy(Mode.FIXED, Policy.k))
    for window in windows:
        sequence = _start(engine, window[:context], len(window) - context + FREE_TOKENS)
        while len(sequence.tokens) < len(window):
            _follow(engine, sequence, window[len(sequence.tokens) :], quality)
        while engine.busy and engine.speculator.model:
            engine.step()
        engine.abort(sequence.id)
    if stats.trials > trials:
        quality.acceptance = (stats.hits - hits) / (stats.trials - trials)
    engine.set_policy(Policy(Mode.ADAPTIVE, 0))
    quality.found = [_finds(engine, windows[0][:context], (index + 0.5) / needles) for index in range(needles)]
    return quality


def _start(engine: Engine, prompt: list[int], max_tokens: int) -> Sequence:
    evictor = engine.target.evictor
    salt = uuid.uuid4().hex if evictor and evictor.window is None else ""  # such a rule must see every token being read
    sampling = Sampling(0, max_tokens=max_tokens, ignore_eos=True)
    engine.add(sequence := engine.prepare(Request("quality", tuple(prompt), sampling, cache_salt=salt)))
    return sequence


def _follow(engine: Engine, sequence: Sequence, rest: list[int], quality: Quality) -> None:
    """One step, in which the text stands in for both the draft and the target's draws."""
    batch, tree = engine.scheduler.next_batch(), Tree(sequence.tokens[-1])
    for token in rest[:-1][: min(_CHAIN, batch.spare_tokens)] if sequence.decoding else ():
        if engine.pool.make_room(sequence.kv.pages_short(sequence.slots + tree.drafts + 1)):
            sequence.kv.grow(sequence.slots + tree.drafts + 1)
            tree.add(tree.drafts, token, 1)
    logs = (
        engine.target.runner.logits(engine.target.forward_batch(batch, [tree]))[:, : engine.tokenizer.size]
        .float()
        .log_softmax(1)
    )
    tokens = rest[: len(logs)]
    quality.losses += (-logs[torch.arange(len(logs)), tokens]).tolist()
    quality.favourites += logs.argmax(dim=1).tolist()
    engine.commit(batch, [tree], [Path(list(range(len(tokens))), tokens)])


def _finds(engine: Engine, haystack: list[int], depth: float) -> bool:
    number, tokenizer = random.Random(depth).randrange(10**5, 10**6), engine.tokenizer
    cut = int(depth * len(haystack))
    text = (
        tokenizer.decode(haystack[:cut], skip_special=True) + _NEEDLE.format(number) + tokenizer.decode(haystack[cut:])
    )
    sequence = _start(engine, tokenizer.encode(text + _QUESTION), _ANSWER_TOKENS)
    while engine.busy:
        engine.step()
    return str(number) in tokenizer.decode(sequence.tokens[sequence.prompt_tokens :])
