"""Edits rows of logits before the draw. Each row is a tree's node, and is edited for its own path."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import torch

from specfleet_api.generation import FinishReason, Sampling

if TYPE_CHECKING:
    from specfleet_engine.sampling.grammar import Grammar

_MOST, _TOO_EARLY, _DROPPED = 1e4, -3e4, -6e4
"""All fit float16. An end that comes too early still beats what a grammar forbids."""


def needs_logits_processor(sampling: Sampling) -> bool:
    return any((_counts(sampling), sampling.logit_bias, sampling.min_tokens, sampling.min_p, sampling.has_grammar))


def _counts(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


class LogitsProcessor:
    def __init__(
        self, sampling: Sampling, prompt: list[int], eos_token_ids: list[int], grammar: Grammar | None
    ) -> None:
        self.grammar, self._sampling, self._eos_token_ids = grammar, sampling, eos_token_ids
        self._output = 0
        self._counts = dict.fromkeys(prompt if sampling.repetition_penalty != 1 else (), 0)
        """How often each token that has been seen stands in the output."""
        self._bias = dict(sampling.logit_bias)

    def push(self, token: int) -> FinishReason | None:
        self._output += 1
        self._counts[token] = self._counts.get(token, 0) + 1
        return self.grammar.push(token) if self.grammar else None

    def edit(self, paths: list[tuple[int, ...]], rows: torch.Tensor) -> None:
        """A path is the tokens that were drafted on the way to a row."""
        sampling = self._sampling
        if self._bias:
            rows[:, list(self._bias)] += rows.new_tensor(list(self._bias.values()))
        if _counts(sampling):
            self._penalise(paths, rows)
        for path, row in zip(paths, rows, strict=True):
            if self._output + len(path) < sampling.min_tokens:
                row[self._eos_token_ids] = _TOO_EARLY
            if self.grammar and (allowed := self.grammar.allowed(path)) is not None:
                row.masked_fill_(torch.from_numpy(~allowed).to(row.device), _DROPPED)
        if sampling.min_p and sampling.temperature:
            least = rows.amax(1, keepdim=True) + sampling.temperature * math.log(sampling.min_p)
            rows.masked_fill_(rows < least, _DROPPED)

    def _penalise(self, paths: list[tuple[int, ...]], rows: torch.Tensor) -> None:
        sampling, known = self._sampling, len(self._counts)
        drafted = {token for path in paths for token in path}
        tokens = np.fromiter([*self._counts, *(drafted - self._counts.keys())], np.int64)
        counts = np.zeros((len(paths), len(tokens)), np.float32)
        counts[:, :known] = np.fromiter(self._counts.values(), np.float32, known)
        columns = {token: np.argmax(tokens == token) for token in drafted}
        for row, path in zip(counts, paths, strict=True):
            for token in path:
                row[columns[token]] += 1
        seen = (counts > 0) | (np.arange(len(tokens)) < known)
        factors = np.where(seen, np.float32(sampling.repetition_penalty), np.float32(1))
        fines = np.float32(sampling.frequency_penalty) * counts + np.float32(sampling.presence_penalty) * (counts > 0)
        places, factor, fine = (torch.from_numpy(each).to(rows.device) for each in (tokens, factors, fines))
        scores = rows[:, places].float()
        scores = torch.where(scores > 0, scores / factor, scores * factor) - fine
        rows[:, places] = scores.clamp(-_MOST, _MOST).to(rows.dtype)
