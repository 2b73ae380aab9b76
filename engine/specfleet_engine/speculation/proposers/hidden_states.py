"""Where the target's hidden states wait for a trained head."""

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Protocol

import torch

from specfleet_engine.kernels.forward_batch import SequenceSlice
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.kv.pool import PageTable
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.tree import Path


class HiddenStates(Protocol):
    def take(self, scored: Iterable[tuple[Sequence, SequenceSlice, Path]]) -> None:
        """Keeps what the head will need from the target's last pass. The trees still have their slots."""


class PagedStates:
    """One for every token, behind the KV in the target's own pages.

    So whatever shares, parks or offloads a page does the same for its states, and a head can catch up at any time.
    """

    def __init__(self, fresh: torch.Tensor, cache: KvCache) -> None:
        self._fresh, self._size = fresh, cache.page_tokens
        tails = cache.memory[:, self._size * cache.offsets[-1] :][:, : fresh[0].nbytes * self._size]
        self._pages = torch.unflatten(tails.view(fresh.dtype), 1, (self._size, -1))  # [pages, page_tokens, hidden]

    def take(self, scored: Iterable[tuple[Sequence, SequenceSlice, Path]]) -> None:
        places, first = [], 0
        for _, seq_slice, path in scored:
            known = seq_slice.context_len - seq_slice.start
            for slot, row in enumerate(
                [*range(known), *(known - 1 + node for node in path.nodes[1:])], seq_slice.start
            ):
                places.append((seq_slice.pages[slot // self._size], slot % self._size, first + row))
            first += len(seq_slice.tokens)
        pages, offsets, rows = torch.tensor(places, device=self._fresh.device).view(-1, 3).T
        self._pages[pages, offsets] = self._fresh[rows]

    def read(self, table: PageTable, first: int, end: int) -> list[torch.Tensor]:
        """Those of the slots from `first` to `end`, as a view for each page."""
        size = self._size
        return [
            self._pages[table.pages[index], max(0, first - index * size) : end - index * size]
            for index in range(first // size, -(-end // size) if first < end else 0)
        ]


class RecentStates:
    """For each sequence, the states from which its last few tokens were drawn."""

    def __init__(self, fresh: torch.Tensor, most: int) -> None:
        self._fresh = fresh
        self.of: defaultdict[Sequence, deque[torch.Tensor]] = defaultdict(lambda: deque(maxlen=most))
        """Each is [1, hidden]."""

    def take(self, scored: Iterable[tuple[Sequence, SequenceSlice, Path]]) -> None:
        owners, rows, end = [], [], 0
        for sequence, seq_slice, path in scored:
            end += len(seq_slice.sampling_metadata)
            owners += [sequence] * len(path.nodes)
            rows += [end - 1 - len(seq_slice.masks) + node for node in path.nodes]
        for sequence, state in zip(owners, self._fresh[rows].split(1), strict=False):
            self.of[sequence].append(state)
