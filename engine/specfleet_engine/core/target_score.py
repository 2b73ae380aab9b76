"""Scores the target on the built-in text, with the kernels, ranks and KV format that serve its requests."""

import torch

from specfleet_api.generation import BareText
from specfleet_engine.core.engine import Engine
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.sampling.batching import row_pieces
from specfleet_store.bits_per_byte import TokenizedText, Window

_PASS_TOKENS = 128
"""Every token of a pass gets logits, so this bounds their memory."""


def bits_per_byte(engine: Engine) -> float | None:
    """Returns None if the context is too short to predict a token. Call it while the engine has no request.

    It goes round the scheduler, so no cache, proposer or metric sees the text.
    """
    tokenizer = engine.tokenizer
    text = TokenizedText(
        encode=lambda passage, special: tokenizer.encode(passage if special else BareText(passage)),
        decode=lambda tokens: tokenizer.decode(tokens, skip_special=True),
    )
    windows = text.windows(_context_tokens(engine))
    if windows is None:
        return None
    return text.score(sum(_loss(engine, window) for window in windows))


def _context_tokens(engine: Engine) -> int:
    """The longest prompt that the pool holds whole. With eviction, that may be less than a request's limit."""
    table = engine.runner.new_table(engine.pool)
    tokens = engine.info.max_model_len
    while tokens and table.pages_needed(tokens) > engine.pool.free:
        tokens //= 2
    return tokens


@torch.inference_mode()
def _loss(engine: Engine, window: Window) -> float:
    """Returns the negative log probability of the window's scored tokens, in nats."""
    runner = engine.runner
    inputs = window.tokens[:-1]
    pass_tokens = min(_PASS_TOKENS, runner.max_scored_rows)
    table = runner.new_table(engine.pool)
    losses: list[float] = []
    for start in range(0, len(inputs), pass_tokens):
        end = min(start + pass_tokens, len(inputs))
        has_room = table.grow(end)
        assert has_room
        chunk = SequenceSlice(
            table.pages,
            start,
            tokens=inputs[start:end],
            positions=list(range(start, end)),
            context_len=end,
            masks=[],
            sampling_metadata=[GREEDY] * (end - start),
        )
        logits = runner.logits(ForwardBatch.of([chunk]))[: end - start, : engine.tokenizer.size]  # [tokens, vocabulary]
        losses += _cross_entropies(logits, window.tokens[start + 1 : end + 1])
        table.computed = end
        table.slide()
    table.truncate(0)
    return sum(losses[window.first_scored - 1 :])


def _cross_entropies(logits: torch.Tensor, next_tokens: list[int]) -> list[float]:
    targets = torch.tensor(next_tokens, device=logits.device)
    losses: list[float] = []
    for rows in row_pieces(*logits.shape):
        losses += torch.nn.functional.cross_entropy(logits[rows].float(), targets[rows], reduction="none").tolist()
    return losses
