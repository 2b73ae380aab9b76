"""Applies the requests' logit bias, penalties, `min_tokens`, grammar, thought budget and `min_p` to the logits."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specfleet_api.generation import FinishReason, Sampling
from specfleet_engine.sampling.batching import Block, Cells, block_pieces, expand, row_pieces, upload
from specfleet_engine.sampling.thought_budget import ThoughtBudget

if TYPE_CHECKING:  # That module needs llguidance, which an engine may do without.
    from specfleet_engine.sampling.grammar import Grammar

# These three are finite, and fit float16.
_PENALISED_LIMIT = 1e4
"""A penalised logit stays within plus or minus this."""
_EARLY_EOS_LOGIT = -3e4
"""The logit of an EOS token before `min_tokens`. It still beats a token that the grammar forbids."""
_MASKED_LOGIT = -6e4
"""The logit of a token that the grammar or `min_p` rules out."""

Paths = list[tuple[int, ...]]
"""For each of a request's consecutive rows of logits, the draft tokens that lead to it."""


def needs_logits_processor(sampling: Sampling) -> bool:
    has_masks = sampling.has_grammar or sampling.thinking_token_budget is not None
    return any((_has_penalties(sampling), sampling.logit_bias, sampling.min_tokens, sampling.min_p, has_masks))


def _has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


class LogitsProcessor:
    """The state of one request that decides how its logits are edited.

    Each row of logits belongs to a node of the draft tree. It is edited as if the node's path, the draft tokens that
    lead to it, were already output. So speculation gives what plain decoding would.
    """

    def __init__(
        self, sampling: Sampling, prompt: list[int], eos_token_ids: list[int], grammar: Grammar | None
    ) -> None:
        self.grammar = grammar
        self.thought_budget: ThoughtBudget | None = None
        self.hook: Callable[[Paths, torch.Tensor], None] | None = None
        """Is given the request's rows after the other edits, and may change them. It is not batched."""
        self._sampling = sampling
        self._num_output_tokens = 0
        self._eos_token_ids = array("i", set(eos_token_ids))
        bias = dict(sampling.logit_bias)
        self._biased_tokens = array("i", bias)
        self._biases = array("f", bias.values())
        self._seen = _SeenTokens(sampling, prompt) if _has_penalties(sampling) else None

    def push(self, token: int) -> FinishReason | None:
        """Records an output token. Returns a reason if the grammar ends the reply there."""
        self._num_output_tokens += 1
        if self._seen:
            self._seen.push(token)
        if self.thought_budget:
            self.thought_budget.push(token)
        return self.grammar.push(token) if self.grammar else None

    def plan(self, edits: _BatchEdits, first_row: int, paths: Paths) -> None:
        """Adds the edits of the request's rows to those of the batch. It touches no tensor."""
        sampling = self._sampling
        if self._biases:
            edits.biases.append(Block(first_row, len(paths), self._biased_tokens, self._biases))
        if self._seen:
            edits.penalties.append(self._seen.block(first_row, paths))
        missing_tokens = sampling.min_tokens - self._num_output_tokens
        if missing_tokens > 0:
            eos_logits = array("f", [_EARLY_EOS_LOGIT]) * len(self._eos_token_ids)
            for row, path in enumerate(paths, first_row):
                if len(path) < missing_tokens:
                    edits.early_eos.append(Block(row, 1, self._eos_token_ids, eos_logits))
        if self.grammar or self.thought_budget:
            for row, path in enumerate(paths, first_row):
                allowed = self._allowed(path)
                if allowed is not None:
                    edits.grammar_rows.append(row)
                    edits.grammar_masks.append(np.packbits(allowed, bitorder="little"))
        if sampling.min_p and sampling.temperature:
            # p >= min_p * p_max is the same as logit >= logit_max + temperature * ln(min_p).
            edits.min_p_rows.extend(range(first_row, first_row + len(paths)))
            edits.min_p_margins.extend([sampling.temperature * math.log(sampling.min_p)] * len(paths))

    def _allowed(self, path: tuple[int, ...]) -> NDArray[np.bool_] | None:
        """Returns a [vocab_size] mask of the tokens that may follow the path, or None if nothing masks them."""
        allowed = self.grammar.allowed(path) if self.grammar else None
        if not self.thought_budget:
            return allowed
        forced = self.thought_budget.forced_token(path)
        if forced is None or (allowed is not None and not allowed[forced]):  # A grammar lets a character end first.
            return allowed
        only_forced = np.zeros(self.thought_budget.vocab_size, np.bool_)
        only_forced[forced] = True
        return only_forced


class LogitsEdit(NamedTuple):
    """One request's rows in the logits of a pass."""

    processor: LogitsProcessor
    first_row: int
    paths: Paths


@torch.inference_mode()
def edit_logits(logits: torch.Tensor, edits: Iterable[LogitsEdit]) -> None:
    """Edits a pass's `logits`, [rows, vocabulary], in place. No two edits may share a row.

    It never waits for the device. Each kind of edit takes a fixed number of calls for a piece of the batch.
    """
    batch = _BatchEdits()
    hooks = []
    for processor, first_row, paths in edits:
        processor.plan(batch, first_row, paths)
        if processor.hook:
            hooks.append((processor.hook, first_row, paths))
    batch.apply(logits)
    for hook, first_row, paths in hooks:
        hook(paths, logits[first_row : first_row + len(paths)])


class _SeenTokens:
    """The distinct tokens that a request's penalties apply to, in arrays that are ready to upload."""

    def __init__(self, sampling: Sampling, prompt: list[int]) -> None:
        self._penalties = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        self._tokens = array("i", sorted(set(prompt)) if sampling.repetition_penalty != 1 else ())
        self._counts = array("f", [0]) * len(self._tokens)
        """How often each token is in the output. One that is only in the prompt has 0, for the repetition penalty."""
        self._column_of = {token: column for column, token in enumerate(self._tokens)}

    def push(self, token: int) -> None:
        column = self._column_of.setdefault(token, len(self._tokens))
        if column == len(self._tokens):
            self._tokens.append(token)
            self._counts.append(0)
        self._counts[column] += 1

    def block(self, first_row: int, paths: Paths) -> Block:
        """The cells that can change, with their counts: the tokens seen so far, then those new in the paths."""
        tokens = self._tokens
        counts = self._counts
        column_of = self._column_of
        num_seen = len(tokens)
        increments = []
        if any(paths):
            new_columns: dict[int, int] = {}
            drafted = []
            for row, path in enumerate(paths):
                for token in path:
                    column = column_of.get(token)
                    if column is None:
                        column = new_columns.setdefault(token, num_seen + len(new_columns))
                    drafted.append((row, column))
            if new_columns:
                tokens = tokens + array("i", new_columns)
                counts = counts + array("f", [0]) * len(new_columns)
            width = len(tokens)
            increments = [row * width + column for row, column in drafted]
        return Block(first_row, len(paths), tokens, counts, (*self._penalties, num_seen), increments)


class _BatchEdits:
    """The edits of a whole batch, by kind."""

    def __init__(self) -> None:
        self.biases: list[Block] = []
        self.penalties: list[Block] = []
        self.early_eos: list[Block] = []
        self.grammar_rows: list[int] = []
        self.grammar_masks: list[NDArray[np.uint8]] = []
        """A bit for each token, set if it is allowed."""
        self.min_p_rows: list[int] = []
        self.min_p_margins: list[float] = []

    def apply(self, logits: torch.Tensor) -> None:
        for blocks, edit in ((self.biases, _add), (self.penalties, _penalise), (self.early_eos, _overwrite)):
            for piece in block_pieces(blocks):
                edit(logits, expand(piece, logits.device))
        vocabulary = logits.shape[1]
        for part in row_pieces(len(self.grammar_rows), vocabulary):
            _mask_forbidden(logits, self.grammar_rows[part], self.grammar_masks[part])
        for part in row_pieces(len(self.min_p_rows), vocabulary):
            _mask_unlikely(logits, self.min_p_rows[part], self.min_p_margins[part])


def _add(logits: torch.Tensor, cells: Cells) -> None:
    logits[cells.rows, cells.tokens] += cells.values.to(logits.dtype)


def _overwrite(logits: torch.Tensor, cells: Cells) -> None:
    logits[cells.rows, cells.tokens] = cells.values.to(logits.dtype)


def _penalise(logits: torch.Tensor, cells: Cells) -> None:
    """Penalises each token that has been seen, with `count` being how often it is in the output and the path.

    logit = logit / repetition_penalty if logit > 0 else logit * repetition_penalty
    logit -= frequency_penalty * count + presence_penalty * (count > 0)
    """
    repetition, frequency, presence, num_seen = cells.parameters.unbind()
    counts = cells.values
    present = counts > 0
    factors = repetition.masked_fill(~present & (cells.columns >= num_seen), 1)
    values = logits[cells.rows, cells.tokens].float()
    values = torch.where(values > 0, values / factors, values * factors)
    values -= frequency * counts + presence * present
    logits[cells.rows, cells.tokens] = values.clamp_(-_PENALISED_LIMIT, _PENALISED_LIMIT).to(logits.dtype)


def _mask_forbidden(logits: torch.Tensor, rows: list[int], masks: list[NDArray[np.uint8]]) -> None:
    device = logits.device
    indexes = upload([rows], len(rows), torch.int64, device)
    packed = upload(masks, len(rows) * len(masks[0]), torch.uint8, device).view(len(rows), -1, 1)
    bits = upload([1 << np.arange(8, dtype=np.uint8)], 8, torch.uint8, device)
    forbidden = (packed & bits).logical_not().flatten(1)[:, : logits.shape[1]]  # [rows, vocabulary]
    logits.index_copy_(0, indexes, logits.index_select(0, indexes).masked_fill_(forbidden, _MASKED_LOGIT))


def _mask_unlikely(logits: torch.Tensor, rows: list[int], margins: list[float]) -> None:
    """Masks each logit that is below its row's largest plus the row's margin."""
    indexes = upload([rows], len(rows), torch.int64, logits.device)
    selected = logits.index_select(0, indexes)  # [rows, vocabulary]
    thresholds = selected.amax(1) + upload([margins], len(rows), torch.float32, logits.device).to(logits.dtype)
    unlikely = selected < thresholds.unsqueeze(1)
    logits.index_copy_(0, indexes, selected.masked_fill_(unlikely, _MASKED_LOGIT))
