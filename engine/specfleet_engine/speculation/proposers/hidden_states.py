"""Stores the target's hidden states, which a trained head takes as its input."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Protocol

import torch

from specfleet_engine.kernels.forward_batch import SequenceSlice
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.scheduling.draft_tree import AcceptedPath
from specfleet_engine.scheduling.sequence import Sequence


class HiddenStates(Protocol):
    """A store for the hidden states that each of the target's passes leaves in an output buffer."""

    def save(self, verified: Iterable[tuple[Sequence, SequenceSlice, AcceptedPath]]) -> None:
        """Saves the states of the last pass's known and accepted tokens. The trees must still have their slots."""


class PagedStates:
    """Keeps a hidden state for every token, behind the KV in the target's own pages. EAGLE-3 needs them all.

    So whatever shares, swaps or offloads a page does the same for its states, and a head can catch up at any time.
    """

    def __init__(self, pass_outputs: torch.Tensor, cache: KvCache) -> None:
        self._pass_outputs = pass_outputs  # [tokens of a pass, hidden]
        self._page_tokens = cache.page_tokens
        kv_bytes = cache.page_tokens * cache.offsets[-1]
        state_bytes = cache.page_tokens * pass_outputs[0].nbytes
        page_tails = cache.memory[:, kv_bytes : kv_bytes + state_bytes].view(pass_outputs.dtype)
        self._pages = torch.unflatten(page_tails, 1, (cache.page_tokens, -1))  # [pages, page_tokens, hidden]

    def save(self, verified: Iterable[tuple[Sequence, SequenceSlice, AcceptedPath]]) -> None:
        copies = []  # the page, the offset in it, and the row of the pass
        first_row = 0
        for _, seq_slice, path in verified:
            known_rows = seq_slice.context_len - seq_slice.start
            accepted_rows = [known_rows - 1 + node for node in path.nodes[1:]]
            for slot, row in enumerate([*range(known_rows), *accepted_rows], seq_slice.start):
                index, offset = divmod(slot, self._page_tokens)
                copies.append((seq_slice.pages[index], offset, first_row + row))
            first_row += len(seq_slice.tokens)
        pages, offsets, rows = torch.tensor(copies, device=self._pass_outputs.device).view(-1, 3).T
        self._pages[pages, offsets] = self._pass_outputs[rows]

    def read(self, table: PageTable, first: int, end: int) -> list[torch.Tensor]:
        """The states in the slots from `first` up to `end`, as a view of [tokens, hidden] for each page."""
        if first >= end:
            return []
        size = self._page_tokens
        return [
            self._pages[table.pages[index], max(0, first - index * size) : end - index * size]
            for index in range(first // size, math.ceil(end / size))
        ]


class RecentStates:
    """Keeps the hidden states from which each sequence's last few tokens were sampled. Medusa needs no others."""

    def __init__(self, pass_outputs: torch.Tensor, max_states: int) -> None:
        self._pass_outputs = pass_outputs  # [sampled rows of a pass, hidden]
        self.by_sequence: defaultdict[Sequence, deque[torch.Tensor]] = defaultdict(lambda: deque(maxlen=max_states))
        """Each state is [1, hidden], and the latest comes last."""

    def save(self, verified: Iterable[tuple[Sequence, SequenceSlice, AcceptedPath]]) -> None:
        owners = []
        rows = []
        end_row = 0
        for sequence, seq_slice, path in verified:
            end_row += len(seq_slice.sampling_metadata)
            root_row = end_row - 1 - len(seq_slice.masks)
            owners += [sequence] * len(path.nodes)
            rows += [root_row + node for node in path.nodes]
        for sequence, state in zip(owners, self._pass_outputs[rows].split(1), strict=False):
            self.by_sequence[sequence].append(state)
