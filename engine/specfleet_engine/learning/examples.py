"""Cuts a sample into examples, whose size is bounded however long its prompt and its reply are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

import torch

from specfleet_engine.kernels.forward_batch import GREEDY, SamplingMetadata
from specfleet_engine.kernels.sampling import noise_key
from specfleet_store.samples import Sample

TOP_TOKENS = 8
"""How many of the target's likeliest tokens are kept for each token of a reply."""
CONTEXT_TOKENS = 768
REPLY_TOKENS = 512
_OPENING_TOKENS = 64
"""A context that is too long loses its middle. Its opening stays, since models attend to it whatever follows."""
_TOKENS_PER_REPLY_TOKEN = 4
"""How many tokens an example may have for each one of its reply, before they are charged to the round's budget."""
_SHARERS = 8
"""About how many examples in a pack divide the work of a start that they share."""


@dataclass(frozen=True, repr=False)  # it must not reach a log
class Example:
    """A stretch of a reply, with the tokens that lead up to it."""

    context: Sequence[int]
    reply: Sequence[int]
    temperature: float
    top_ids: torch.Tensor  # [reply, TOP_TOKENS]
    top_logprobs: torch.Tensor  # [reply, TOP_TOKENS], and -inf where the sample has none
    sampling: Sequence[SamplingMetadata]
    """For each token of the reply, how the runtime would have drawn the draft's guess at it."""
    shared_tokens: int
    """How far its context agrees with that of the sample before it, as through a system prompt."""

    @property
    def cost_tokens(self) -> int:
        """What it takes from a round's budget, so that long prompts cannot make the round long."""
        own_tokens = len(self.context) - self.shared_tokens + len(self.reply)
        return max(len(self.reply), (own_tokens + self.shared_tokens // _SHARERS) // _TOKENS_PER_REPLY_TOKEN)


def cut(sample: Sample, previous_context: Sequence[int] = ()) -> Iterator[Example]:
    tokens = [*sample.prompt, *sample.reply]
    no_rows: list[list[int]] = [[]] * len(sample.reply)
    for start in range(0, len(sample.reply), REPLY_TOKENS):
        context = tokens[: len(sample.prompt) + start]
        if len(context) > CONTEXT_TOKENS:
            context = context[:_OPENING_TOKENS] + context[_OPENING_TOKENS - CONTEXT_TOKENS :]
        stretch = slice(start, start + REPLY_TOKENS)
        yield Example(
            context=context,
            reply=sample.reply[stretch],
            temperature=sample.temperature,
            top_ids=_padded((sample.top_ids or no_rows)[stretch], 0, torch.int64),
            top_logprobs=_padded((sample.top_logprobs or no_rows)[stretch], -torch.inf, torch.float32),
            sampling=[_draft_sampling(sample, position) for position in range(len(sample.reply))[stretch]],
            shared_tokens=sum(takewhile(bool, map(eq, context, previous_context))),
        )


def reply_tokens(examples: Sequence[Example]) -> int:
    return sum(len(example.reply) for example in examples)


def first_within(examples: Sequence[Example], budget_tokens: float) -> list[Example]:
    """Returns the leading examples that fit the budget, and at least one."""
    for index, example in enumerate(examples):
        budget_tokens -= example.cost_tokens
        if budget_tokens < 0:
            return list(examples[: max(1, index)])
    return list(examples)


def _draft_sampling(sample: Sample, position: int) -> SamplingMetadata:
    """A sampled reply without a seed comes from vLLM, which drafts greedily."""
    if sample.seed is None:
        return GREEDY
    key = noise_key(sample.seed, position, sample.choice)
    return SamplingMetadata(sample.temperature, sample.top_p, sample.top_k, key)


def _padded(rows: Sequence[Sequence[float]], filler: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor([[*row, *[filler] * TOP_TOKENS][:TOP_TOKENS] for row in rows], dtype=dtype)
