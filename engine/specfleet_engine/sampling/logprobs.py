"""Log probabilities, from the target's logits before any logits processor has edited them."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from specfleet_api.generation import MAX_TOP_LOGPROBS, Logprob
from specfleet_engine.sampling.batching import row_pieces, upload
from specfleet_engine.sampling.time_budget import UNLIMITED, TimeBudget
from specfleet_engine.tokenizer.tokenizer import Tokenizer

_ROW_WEIGHT = 10
"""A request's share of the time for scoring a batch is in proportion to tokens * (_ROW_WEIGHT + top)."""

_new_logprob = partial(tuple.__new__, Logprob)
"""Makes a `Logprob` of a tuple with all its fields. Unlike the constructor, it runs no Python code."""


class Logprobs:
    """The log probabilities that one request asks for: each output token's, with the `top` likeliest alternatives.

    If a `prompt` is given, it collects the same for the prompt's tokens. `HeldLogits` computes them.
    """

    def __init__(self, tokenizer: Tokenizer, top: int, prompt: list[int] | None) -> None:
        self.budget = UNLIMITED
        """Pays for the scoring."""
        self.top = min(top, tokenizer.size)
        self._tokenizer = tokenizer
        self._prompt_tokens = prompt or []
        self.prompt = [Logprob(token, tokenizer.token_bytes(token), None) for token in self._prompt_tokens[:1]]
        """The prompt's log probabilities so far. The first token has none, because nothing comes before it."""

    @property
    def needs_prompt_logits(self) -> bool:
        """Whether some of the prompt is still unscored, so that prefill must compute logits for every token."""
        return len(self.prompt) < len(self._prompt_tokens)

    def read_prompt(self, first: int, rows: torch.Tensor) -> None:
        """Scores the prompt from a prefill chunk's logits, [tokens, vocabulary], which begin at position `first`.

        After a preemption, the leading rows may have been scored before.
        """
        num_scored = len(self.prompt)
        new_rows = rows[num_scored - 1 - first :]
        tokens = self._prompt_tokens[num_scored : num_scored + len(new_rows)]
        held = HeldLogits(new_rows, [LogprobRows(self, 0, len(new_rows))], copy=False)
        scores = held.score([(range(len(tokens)), tokens)])[0]
        with self.budget.spend():
            ranks = _read_ranks(new_rows, tokens)
            self.prompt += (score._replace(rank=rank) for score, rank in zip(scores, ranks, strict=True))

    def describe(self, token: int, value: float, top_ids: list[int], top_values: list[float]) -> Logprob:
        """Makes a token's `Logprob`, with as many of the alternatives as the request wants."""
        token_bytes = self._tokenizer.token_bytes
        ids = top_ids[: self.top]
        fields = zip(ids, map(token_bytes, ids), top_values, repeat(()), repeat(0), strict=False)
        return _new_logprob((token, token_bytes(token), value, tuple(map(_new_logprob, fields)), 0))


class LogprobRows(NamedTuple):
    """One request's rows in the logits of a pass: one for each node of its draft tree."""

    logprobs: Logprobs
    first_row: int
    num_rows: int


class HeldLogits:
    """The unedited logits of the requests that want log probabilities, kept until their accepted paths are known."""

    def __init__(self, logits: torch.Tensor, requests: Sequence[LogprobRows], *, copy: bool = True) -> None:
        """Copies the requests' rows of `logits`, [rows, vocabulary], without waiting for the device.

        Without `copy` it takes no memory, but those rows must not change until they are scored.
        """
        self._logprobs = [request.logprobs for request in requests]
        self._first_rows = [request.first_row for request in requests]
        self._logits = logits
        if copy and requests:
            rows: list[int] = []
            for index, (_, first_row, num_rows) in enumerate(requests):
                self._first_rows[index] = len(rows)
                rows += range(first_row, first_row + num_rows)
            indexes = upload([np.array(rows, np.int64)], len(rows), torch.int64, logits.device)
            self._logits = logits.index_select(0, indexes)

    def score(self, paths: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[tuple[Logprob, ...]]:
        """Scores each request's tokens, with one read from the device.

        `paths` has, for each request in order, its accepted nodes and the tokens that were sampled at them. A node
        counts from the request's first row. Nodes beyond the last token are ignored.
        """
        rows: list[int] = []
        tokens: list[int] = []
        owners: list[Logprobs] = []
        spans = []
        weights: dict[TimeBudget, int] = defaultdict(int)
        for logprobs, first_row, (nodes, sampled) in zip(self._logprobs, self._first_rows, paths, strict=True):
            spans.append(slice(len(rows), len(rows) + len(sampled)))
            for index, token in enumerate(sampled):
                rows.append(first_row + nodes[index])
                tokens.append(token)
                owners.append(logprobs)
            weights[logprobs.budget] += len(sampled) * (_ROW_WEIGHT + logprobs.top)
        if not rows:
            return [()] * len(paths)
        with TimeBudget.spend_together(weights):
            scores = _read_scores(self._logits, rows, tokens, max(logprobs.top for logprobs in self._logprobs))
            results = tuple(map(Logprobs.describe, owners, tokens, *scores))
            return [results[span] for span in spans]


def _read_scores(
    logits: torch.Tensor, rows: list[int], tokens: list[int], top: int
) -> tuple[list[float], list[list[int]], list[list[float]]]:
    """Returns each token's log probability in its row, and the ids and log probabilities of the row's `top` best."""
    vocabulary = logits.shape[1]
    # Which of several equal values `topk` takes depends on k, so k does not follow what the batch asks for.
    k = min(MAX_TOP_LOGPROBS, vocabulary) if top else 0
    indexes = upload([rows, tokens], 2 * len(rows), torch.int64, logits.device).view(2, -1)
    pieces = [_score_piece(logits, indexes[:, part], k) for part in row_pieces(len(rows), vocabulary)]
    scores = torch.cat(pieces).cpu().numpy()  # [rows, 1 + 2 * k]
    top_values = scores[:, 1 : 1 + k]
    top_ids = scores[:, 1 + k :].astype(np.int64)
    # The order that `topk` gives to equal values may depend on the number of rows. Here the lower id comes first.
    best = (np.arange(len(rows))[:, None], np.lexsort((top_ids, -top_values))[:, :top])
    return scores[:, 0].tolist(), top_ids[best].tolist(), top_values[best].tolist()


def _read_ranks(logits: torch.Tensor, tokens: list[int]) -> list[int]:
    """Returns 1 plus the number of likelier tokens, for the token of each of the first rows of `logits`."""
    if not tokens:
        return []
    indexes = upload([tokens], len(tokens), torch.int64, logits.device).unsqueeze(1)  # [tokens, 1]
    rows = logits[: len(tokens)]
    chosen = rows.gather(1, indexes)
    likelier = [(rows[part] > chosen[part]).sum(1) for part in row_pieces(len(tokens), logits.shape[1])]
    ranks: list[int] = (torch.cat(likelier) + 1).tolist()
    return ranks


def _score_piece(logits: torch.Tensor, indexes: torch.Tensor, k: int) -> torch.Tensor:
    """For each row, the token's log probability, the `k` best, and their ids, which float32 holds exactly."""
    rows, tokens = indexes.unbind()
    logprobs = logits.index_select(0, rows).float().log_softmax(1)  # [rows, vocabulary]
    chosen = logprobs.gather(1, tokens.unsqueeze(1))
    if not k:
        return chosen
    best = logprobs.topk(k, sorted=False)
    return torch.cat([chosen, best.values, best.indices.float()], dim=1)
