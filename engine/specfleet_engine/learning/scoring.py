"""Measures a draft's acceptance on held-out replies, without the target."""

import math
from collections.abc import Sequence
from itertools import islice

import torch

from specfleet_engine.kernels.forward_batch import pack_sampling
from specfleet_engine.kernels.sampling import sample_rows
from specfleet_engine.learning.batches import packs
from specfleet_engine.learning.examples import Example, reply_tokens
from specfleet_engine.learning.model import LOGIT_ROWS, Draft


@torch.no_grad()
def score(draft: Draft, replies: Sequence[Sequence[Example]]) -> list[float]:
    """Returns how many tokens of each reply the draft would have guessed, in the format that it is served in."""
    examples = [example for reply in replies for example in reply]
    sampling = (row for example in examples for row in example.sampling)
    weights = draft.served_weights()
    guesses = []
    for pack in packs(examples, draft.device):
        for states in draft.states(pack, weights).split(LOGIT_ROWS):
            rows = pack_sampling(islice(sampling, len(states)))
            drawn = sample_rows(draft.logits(states, weights), rows, draft.source.tokenizer.size, width=1)
            guesses += drawn.tokens[:, 0].tolist()
    hits = torch.tensor(guesses) == torch.tensor([token for example in examples for token in example.reply])
    return [float(part.sum()) for part in hits.split([reply_tokens(reply) for reply in replies])]


def margin(before: Sequence[float], after: Sequence[float], tokens: Sequence[int]) -> float:
    """Returns two standard errors of the change in acceptance, from each reply's accepted tokens and its length.

    The reply is the unit, because its tokens are not independent.
    """
    gains = [new - old for old, new in zip(before, after, strict=True)]
    change = sum(gains) / sum(tokens)
    squares = sum((gain - change * count) ** 2 for gain, count in zip(gains, tokens, strict=True))
    return 2 * math.sqrt(squares * len(gains) / (len(gains) - 1)) / sum(tokens)
