"""Measures a draft's acceptance on held-out replies, without the target."""

import math
from collections.abc import Sequence

import torch

from specfleet_engine.learning.batches import Labels, packs
from specfleet_engine.learning.examples import Example, reply_tokens
from specfleet_engine.learning.model import LOGIT_ROWS, Draft

_LEAST_TEMPERATURE = 0.01
"""Below this, a reply counts as greedy."""


@torch.no_grad()
def score(draft: Draft, replies: Sequence[Sequence[Example]]) -> list[float]:
    """Returns how many tokens of each reply the draft would have had accepted, in the format that it is served in."""
    weights = draft.served_weights()
    accepted = []
    for pack in packs([example for reply in replies for example in reply], draft.device):
        states = draft.states(pack, weights)
        for rows, labels in zip(states.split(LOGIT_ROWS), pack.labels.split(LOGIT_ROWS), strict=True):
            accepted.append(acceptance(draft.logits(rows, weights), labels))
    return [float(part.sum()) for part in torch.cat(accepted).split([reply_tokens(reply) for reply in replies])]


def acceptance(logits: torch.Tensor, labels: Labels) -> torch.Tensor:
    """Returns each row's chance of acceptance.

    For a sampled reply it is the overlap sum(min(p, q)) at the reply's temperature, over the target's likeliest tokens.
    Otherwise it is whether the draft's first choice is the reply's token. That also holds for a sampled reply without
    log probabilities, since it comes from vLLM, which drafts greedily.
    """
    is_right = (logits.argmax(1) == labels.tokens).float()
    is_known = labels.top_logprobs.isfinite()
    has_overlap = (labels.temperatures >= _LEAST_TEMPERATURE) & is_known.any(1)
    if not has_overlap.any():
        return is_right
    temperatures = labels.temperatures.clamp_min(_LEAST_TEMPERATURE)[:, None]
    # The rest of the target's probability is taken to lie on tokens as likely as the last one that is known.
    last = labels.top_logprobs.masked_fill(~is_known, 0).amin(1, keepdim=True)
    rest = (1 - labels.top_logprobs.exp().sum(1, keepdim=True)).clamp_min(0)
    tail = rest.log() - last + last / temperatures
    target = torch.cat([labels.top_logprobs / temperatures, tail], 1).softmax(1)[:, :-1]
    drafted = (logits / temperatures).softmax(1).gather(1, labels.top_ids)
    return torch.where(has_overlap, torch.minimum(target, drafted).sum(1), is_right)


def margin(before: Sequence[float], after: Sequence[float], tokens: Sequence[int]) -> float:
    """Returns two standard errors of the change in acceptance, from each reply's accepted tokens and its length.

    The reply is the unit, because its tokens are not independent.
    """
    gains = [new - old for old, new in zip(before, after, strict=True)]
    change = sum(gains) / sum(tokens)
    squares = sum((gain - change * count) ** 2 for gain, count in zip(gains, tokens, strict=True))
    return 2 * math.sqrt(squares * len(gains) / (len(gains) - 1)) / sum(tokens)
