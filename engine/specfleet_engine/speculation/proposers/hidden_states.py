"""Stores the target's hidden states, which a trained head takes as its input."""

import math
from collections import defaultdict, deque
from typing import Protocol

import numpy as np
import torch

from specfleet_engine.kernels.forward_batch import ForwardBatch
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.scheduling.batch import VerifyResult
from specfleet_engine.scheduling.sequence import Sequence


class HiddenStates(Protocol):
    """A store for the hidden states that each of the target's passes leaves in an output buffer."""

    def save(self, sequences: list[Sequence], forward_batch: ForwardBatch, result: VerifyResult) -> None:
        """Saves the states of the last pass's known and accepted tokens. The trees must still have their slots."""


class PagedStates:
    """Keeps a hidden state for every token, behind the KV in the target's own pages. EAGLE-3 needs them all.

    So whatever shares, swaps or offloads a page does the same for its states, and a head can catch up at any time.
    They lie in the pages of the first group of layers, which then gives back none.
    """

    def __init__(self, pass_outputs: torch.Tensor, cache: KvCache) -> None:
        self._pass_outputs = pass_outputs  # [tokens of a pass, hidden]
        self._page_tokens = cache.page_tokens
        self._groups = len(cache.groups)
        kv_bytes = cache.kv_bytes
        state_bytes = cache.page_tokens * pass_outputs[0].nbytes
        page_tails = cache.memory[:, kv_bytes : kv_bytes + state_bytes].view(pass_outputs.dtype)
        self._pages = torch.unflatten(page_tails, 1, (cache.page_tokens, -1))  # [pages, page_tokens, hidden]

    def save(self, sequences: list[Sequence], forward_batch: ForwardBatch, result: VerifyResult) -> None:
        trees = result.trees
        accepted = result.paths.rows[trees.depths[result.paths.rows] > 0]
        accepted_owners = trees.owners[accepted]
        slots = forward_batch.slots()
        known = (slots < forward_batch.context_lens[forward_batch.owners]).nonzero()[0]
        root_rows = forward_batch.sizes.cumsum() - trees.sizes
        rows = np.concatenate((known, root_rows[accepted_owners] + trees.offsets[accepted]))
        slots = np.concatenate((slots[known], forward_batch.context_lens[accepted_owners] + trees.depths[accepted] - 1))
        tables = forward_batch.tables[forward_batch.owners[rows]]
        pages = forward_batch.pages[tables + slots // self._page_tokens * self._groups]
        copies = torch.from_numpy(np.array((pages, slots % self._page_tokens, rows))).to(self._pass_outputs.device)
        self._pages[copies[0], copies[1]] = self._pass_outputs[copies[2]]

    def read(self, table: PageTable, first: int, end: int) -> list[torch.Tensor]:
        """The states in the slots from `first` up to `end`, as a view of [tokens, hidden] for each page."""
        if first >= end:
            return []
        size = self._page_tokens
        return [
            self._pages[table.pages[index * self._groups], max(0, first - index * size) : end - index * size]
            for index in range(first // size, math.ceil(end / size))
        ]


class RecentStates:
    """Keeps the hidden states from which each sequence's last few tokens were sampled. Medusa needs no others."""

    def __init__(self, pass_outputs: torch.Tensor, max_states: int) -> None:
        self._pass_outputs = pass_outputs  # [sampled rows of a pass, hidden]
        self.by_sequence: defaultdict[Sequence, deque[torch.Tensor]] = defaultdict(lambda: deque(maxlen=max_states))
        """Each state is [1, hidden], and the latest comes last."""

    def save(self, sequences: list[Sequence], forward_batch: ForwardBatch, result: VerifyResult) -> None:
        trees = result.trees
        owners = trees.owners[result.paths.rows]
        rows = (forward_batch.scored.cumsum() - trees.sizes)[owners] + trees.offsets[result.paths.rows]
        for owner, state in zip(owners.tolist(), self._pass_outputs[rows.tolist()].split(1), strict=False):
            self.by_sequence[sequences[owner]].append(state)
