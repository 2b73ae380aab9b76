"""Defers copies of KV slots, so that one launch serves a whole batch."""

from collections.abc import Sequence
from itertools import accumulate, chain

from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.pages import GroupViews, move_slots
from specfleet_engine.kernels.cuda.transfer import UploadBuffer
from specfleet_engine.kernels.interface import KvCache
from specfleet_engine.util.arrays import ints

MAX_LAUNCH_MOVES = 1 << 14
"""The most moves in one launch, which sizes their upload buffer."""


class MoveQueue:
    """The moves that `ModelBackend.move` has accepted and not yet launched.

    The calls in one launch run in parallel. So a call that shares a page with a pending one first flushes the queue.
    """

    def __init__(self, device_info: DeviceInfo, max_launch_moves: int) -> None:
        self._max_launch_moves = max_launch_moves
        self._device_info = device_info
        self._upload = UploadBuffer(device_info, 3 * self._max_launch_moves + 1)
        self._pending: dict[KvCache, tuple[GroupViews, list[list[int]]]] = {}
        self._touched_pages: set[int] = set()
        self._count = 0

    def add(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        groups = cache.groups
        for index, group in enumerate(groups):
            self._add_to_group(group, pages[index :: len(groups)] if len(groups) > 1 else pages, moves)

    def _add_to_group(self, cache: KvCache, pages: Sequence[int], moves: list[tuple[int, int]]) -> None:
        page_tokens = cache.page_tokens
        if cache not in self._pending:
            self._pending[cache] = GroupViews.of(cache), []
        for first in range(0, len(moves), self._max_launch_moves):
            chunk = moves[first : first + self._max_launch_moves]
            pool_slots = [
                pages[slot // page_tokens] * page_tokens + slot % page_tokens for slot in chain.from_iterable(chunk)
            ]
            touched = {pool_slot // page_tokens for pool_slot in pool_slots}
            if touched & self._touched_pages or self._count + len(chunk) > self._max_launch_moves:
                self.flush()
            self._pending[cache][1].append(pool_slots)
            self._touched_pages |= touched
            self._count += len(chunk)

    def flush(self) -> None:
        for pages, calls in self._pending.values():
            if calls:
                starts = accumulate(map(len, calls), initial=len(calls) + 1)
                move_slots(self._device_info, pages, self._upload(ints(chain(starts, *calls))), len(calls))
                calls.clear()
        self._touched_pages.clear()
        self._count = 0
