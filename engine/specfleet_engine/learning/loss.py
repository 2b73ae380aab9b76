"""What training minimises. `benchmarks/losses.py` compares it with others."""

from collections.abc import Callable

import torch

from specfleet_engine.learning.batches import Labels

Loss = Callable[[torch.Tensor, Labels], torch.Tensor]
"""Takes the draft's logits as [rows, vocabulary], and returns each row's loss."""

_GREEDY_TEMPERATURE = 0.5
"""A greedy reply needs only the target's first choice, but its close seconds say what it might choose elsewhere."""
_LEAST_TEMPERATURE = 0.5
"""A sampled reply is fitted at its own temperature, or at this one, under which the gradient would be too steep."""


def target_distribution(labels: Labels) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the tokens that the draft should predict and their probabilities, each as [rows, TOP_TOKENS + 1].

    They are the target's likeliest tokens, sharpened. The last column is the reply's own token. It has all the weight
    where nothing else is known, as in a sampled reply, or where a grammar or a penalty overruled a greedy choice.
    """
    is_own = (labels.top_ids == labels.tokens[:, None]) & labels.top_logprobs.isfinite()
    is_best = labels.top_logprobs == labels.top_logprobs.amax(1, keepdim=True)
    is_explained = (is_own & is_best).any(1, keepdim=True) & (labels.temperatures == 0)[:, None]
    sharpened = torch.where(is_explained, (labels.top_logprobs / _GREEDY_TEMPERATURE).softmax(1), 0)
    return torch.cat([labels.top_ids, labels.tokens[:, None]], 1), torch.cat([sharpened, ~is_explained], 1)


def distillation_loss(logits: torch.Tensor, labels: Labels) -> torch.Tensor:
    """The engine divides the draft's logits by a request's temperature, so a sampled reply is fitted in that form."""
    temperatures = torch.where(labels.temperatures > 0, labels.temperatures.clamp_min(_LEAST_TEMPERATURE), 1)
    ids, probabilities = target_distribution(labels)
    return -(probabilities * (logits / temperatures[:, None]).log_softmax(1).gather(1, ids)).sum(1)
