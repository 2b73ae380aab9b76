"""The page table of a model whose sliding windows give back the pages behind them."""

import math

from specfleet_engine.kernels.kv_layout import NO_PAGE, KvLayout
from specfleet_engine.kv.pool import PageKey, PagePool, PageSalt, PageTable


class WindowedTable(PageTable):
    """A page table in which a group with a window holds only the blocks around the last computed token.

    Such a group takes its pages a pass ahead of the computed tokens, so a long prompt must `grow` again before each
    chunk. It takes a whole window's at the start, so that a prompt that has been admitted has the room to end.
    `KvLayout.sequence_pages` is the most that it holds.
    """

    def __init__(
        self,
        pool: PagePool,
        page_tokens: int,
        layout: KvLayout,
        *,
        pass_tokens: int,
        reclaimable: bool = False,
        salt: PageSalt | None = None,
    ) -> None:
        """`pass_tokens` is the most slots past the computed ones that are written between two calls of `grow`."""
        super().__init__(pool, page_tokens, reclaimable=reclaimable, salt=salt)
        self.groups = len(layout.groups)
        self.window_blocks = layout.window_blocks(page_tokens)
        self._pass_blocks = math.ceil(pass_tokens / page_tokens)
        self._held = [range(0)] * self.groups
        """The blocks in which each group has a page."""
        self._bookmarks: list[PageKey] = []

    def pages_needed(self, slots: int, computed: int = 0) -> int:
        return sum(len(self._needed(group, slots, computed)) for group in range(self.groups))

    def pages_short(self, slots: int) -> int:
        return sum(len(self._missing(group, slots)) for group in range(self.groups))

    def grow(self, slots: int) -> bool:
        """Takes the pages that the next pass may need, on its way to `slots` in all."""
        if slots <= self.slots:
            return True
        if self.pages_short(slots) > self.pool.free:
            return False
        missing = [self._missing(group, slots) for group in range(self.groups)]
        self.pages.extend([NO_PAGE] * (max(blocks.stop for blocks in missing) * self.groups - len(self.pages)))
        for group, blocks in enumerate(missing):
            for block in blocks:
                self.pages[block * self.groups + group] = self.pool.take()
            self._held[group] = range(self._held[group].start, blocks.stop)
        self._count_slots()
        if self.reclaimable:
            self.pool.reclaimable_tables.setdefault(self)
        return True

    def start_from(self, pages: list[int], computed: int) -> None:
        super().start_from(pages, computed)
        blocks = len(pages) // self.groups
        self._held = [self._needed(group, blocks * self.page_tokens, computed) for group in range(self.groups)]

    def slide(self) -> None:
        """It keeps the window of the last computed token, which a sibling or a draft worker may compute again."""
        last_block = (self.computed - 1) // self.page_tokens
        for group, held in enumerate(self._held):
            first = max(held.start, self.first_block(group, last_block))
            for block in range(held.start, first):
                self.pool.release(self.pages[block * self.groups + group])
                self.pages[block * self.groups + group] = NO_PAGE
            self._held[group] = range(first, held.stop)

    def holds_context(self, slot: int) -> bool:
        block = slot // self.page_tokens
        return all(held.start <= self.first_block(group, block) for group, held in enumerate(self._held))

    def bookmark(self, keys: list[PageKey]) -> None:
        """Has the pool evict these pages last, until this table is emptied. They replace any earlier ones."""
        self.pool.add_bookmarks(keys)
        self.pool.remove_bookmarks(self._bookmarks)
        self._bookmarks = keys

    def truncate(self, slots: int) -> None:
        """If the window at the new end has been given back, nothing before it is of any use, and all is released."""
        if slots < self.computed:
            slots = slots if self.holds_context(slots) else 0
            self.computed = slots
        blocks = math.ceil(slots / self.page_tokens)
        if blocks * self.groups < len(self.pages):
            for page in reversed(self.pages[blocks * self.groups :]):
                if page != NO_PAGE:
                    self.pool.release(page)
            del self.pages[blocks * self.groups :]
            self._held = [range(min(held.start, blocks), min(held.stop, blocks)) for held in self._held]
            self._count_slots()
        if not self.pages:
            self.bookmark([])
            self._reset()

    def _needed(self, group: int, slots: int, computed: int) -> range:
        """The blocks in which the group needs a page for the next pass."""
        end = math.ceil(slots / self.page_tokens)
        window = self.window_blocks[group]
        block = computed // self.page_tokens
        if window is not None:
            end = min(end, max(block, window + 1) + 1 + self._pass_blocks)
        return range(self.first_block(group, block), end)

    def _missing(self, group: int, slots: int) -> range:
        first = self._held[group].stop
        return range(first, max(first, self._needed(group, slots, self.computed).stop))

    def _count_slots(self) -> None:
        self.slots = min(held.stop for held in self._held) * self.page_tokens


def page_table(
    pool: PagePool,
    page_tokens: int,
    layout: KvLayout,
    *,
    pass_tokens: int,
    reclaimable: bool = False,
    salt: PageSalt | None = None,
) -> PageTable:
    """An empty page table of the kind that the layout needs."""
    if layout.slides:
        return WindowedTable(pool, page_tokens, layout, pass_tokens=pass_tokens, reclaimable=reclaimable, salt=salt)
    return PageTable(pool, page_tokens, reclaimable=reclaimable, salt=salt)
