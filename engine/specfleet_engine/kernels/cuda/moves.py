"""Moves of slots, put off so that one launch serves a whole batch."""

from array import array
from itertools import accumulate, chain

from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.pages import Pages, compact
from specfleet_engine.kernels.cuda.transfer import Upload
from specfleet_engine.kernels.interface import KvCache

_LAUNCH_MOVES = 1 << 14


class Moves:
    """The calls in one launch run side by side, so one that shares a page with another waits for the next launch."""

    def __init__(self, device_info: DeviceInfo) -> None:
        self._chip, self._upload = device_info, Upload(device_info, 3 * _LAUNCH_MOVES + 1)
        self._waiting: dict[KvCache, tuple[Pages, list[list[int]]]] = {}
        self._touched: set[int] = set()
        self._count = 0

    def add(self, cache: KvCache, pages: list[int], moves: list[tuple[int, int]]) -> None:
        size = cache.page_tokens
        if cache not in self._waiting:
            self._waiting[cache] = Pages.of(cache), []
        for first in range(0, len(moves), _LAUNCH_MOVES):
            some = moves[first : first + _LAUNCH_MOVES]
            cells = [pages[slot // size] * size + slot % size for slot in chain.from_iterable(some)]
            touched = {cell // size for cell in cells}
            if touched & self._touched or self._count + len(some) > _LAUNCH_MOVES:
                self.flush()
            self._waiting[cache][1].append(cells)
            self._touched |= touched
            self._count += len(some)

    def flush(self) -> None:
        for pages, calls in self._waiting.values():
            if calls:
                starts = accumulate(map(len, calls), initial=len(calls) + 1)
                compact(self._chip, pages, self._upload(array("q", chain(starts, *calls))), len(calls))
                calls.clear()
        self._touched.clear()
        self._count = 0
