"""Applies a request's logit bias, penalties, `min_tokens`, grammar and `min_p` to the logits before sampling."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from specfleet_api.generation import FinishReason, Sampling

if TYPE_CHECKING:  # That module needs llguidance, which an engine may do without.
    from specfleet_engine.sampling.grammar import Grammar

# These three are finite, and fit float16.
_PENALISED_LIMIT = 1e4
"""A penalised logit stays within plus or minus this."""
_EARLY_EOS_LOGIT = -3e4
"""The logit of an EOS token before `min_tokens`. It still beats a token that the grammar forbids."""
_MASKED_LOGIT = -6e4
"""The logit of a token that the grammar or `min_p` rules out."""


def needs_logits_processor(sampling: Sampling) -> bool:
    return any(
        (_has_penalties(sampling), sampling.logit_bias, sampling.min_tokens, sampling.min_p, sampling.has_grammar)
    )


def _has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


class LogitsProcessor:
    """Edits the logits of one request.

    Each row of logits belongs to a node of the draft tree. It is edited as if the node's path, the draft tokens that
    lead to it, were already output. So speculation gives what plain decoding would.
    """

    def __init__(
        self, sampling: Sampling, prompt: list[int], eos_token_ids: list[int], grammar: Grammar | None
    ) -> None:
        self.grammar = grammar
        self._sampling = sampling
        self._eos_token_ids = eos_token_ids
        self._num_output_tokens = 0
        self._counts = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else (), 0)
        """How often each token is in the output. One that is only in the prompt has 0, for the repetition penalty."""
        self._bias = dict(sampling.logit_bias)

    def push(self, token: int) -> FinishReason | None:
        """Records an output token. Returns a reason if the grammar ends the reply there."""
        self._num_output_tokens += 1
        self._counts[token] = self._counts.get(token, 0) + 1
        return self.grammar.push(token) if self.grammar else None

    def edit(self, paths: list[tuple[int, ...]], rows: torch.Tensor) -> None:
        """Edits `rows`, which is [len(paths), vocabulary], in place."""
        sampling = self._sampling
        if self._bias:
            rows[:, list(self._bias)] += rows.new_tensor(list(self._bias.values()))
        if _has_penalties(sampling):
            self._apply_penalties(paths, rows)
        for path, row in zip(paths, rows, strict=True):
            if self._num_output_tokens + len(path) < sampling.min_tokens:
                row[self._eos_token_ids] = _EARLY_EOS_LOGIT
            allowed = self.grammar.allowed(path) if self.grammar else None
            if allowed is not None:
                row.masked_fill_(torch.from_numpy(~allowed).to(row.device), _MASKED_LOGIT)
        if sampling.min_p and sampling.temperature:
            # p >= min_p * p_max is the same as logit >= logit_max + temperature * ln(min_p).
            threshold = rows.amax(1, keepdim=True) + sampling.temperature * math.log(sampling.min_p)
            rows.masked_fill_(rows < threshold, _MASKED_LOGIT)

    def _apply_penalties(self, paths: list[tuple[int, ...]], rows: torch.Tensor) -> None:
        """Penalises each token that has been seen, with `count` being how often it is in the output and the path.

        logit = logit / repetition_penalty if logit > 0 else logit * repetition_penalty
        logit -= frequency_penalty * count + presence_penalty * (count > 0)
        """
        sampling = self._sampling
        num_seen = len(self._counts)
        drafted = {token for path in paths for token in path}
        # Only these columns can change: the tokens seen so far, and then those that are new in the paths.
        tokens = np.fromiter([*self._counts, *(drafted - self._counts.keys())], np.int64)
        counts = np.zeros((len(paths), len(tokens)), np.float32)
        counts[:, :num_seen] = np.fromiter(self._counts.values(), np.float32, num_seen)
        column_of = {token: np.argmax(tokens == token) for token in drafted}
        for row_counts, path in zip(counts, paths, strict=True):
            for token in path:
                row_counts[column_of[token]] += 1
        seen = (counts > 0) | (np.arange(len(tokens)) < num_seen)
        repetition = np.where(seen, np.float32(sampling.repetition_penalty), np.float32(1))
        frequency = np.float32(sampling.frequency_penalty) * counts
        presence = np.float32(sampling.presence_penalty) * (counts > 0)

        columns = torch.from_numpy(tokens).to(rows.device)
        factors = torch.from_numpy(repetition).to(rows.device)
        penalties = torch.from_numpy(frequency + presence).to(rows.device)
        logits = rows[:, columns].float()  # [paths, tokens]
        logits = torch.where(logits > 0, logits / factors, logits * factors) - penalties
        rows[:, columns] = logits.clamp(-_PENALISED_LIMIT, _PENALISED_LIMIT).to(rows.dtype)
