"""One pool of KV pages for every model, and each sequence's page table into it. No tensor is touched here.

A page with a key is cached: it is read-only, and any table may share it. When the last table releases it, it counts as
free, but keeps its content until it is needed for something else, least recently used first.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from enum import IntEnum, auto
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from specfleet_engine.kernels.kv_layout import NO_PAGE


class PageKind(IntEnum):
    """Whose KV a cached page holds."""

    TARGET = auto()
    DRAFT = auto()
    SWAPPED = auto()
    """The target's KV of a preempted sequence, under a random key that only that sequence knows."""


class PageKey(NamedTuple):
    """Identifies the content of a cached page."""

    kind: PageKind
    digest: bytes
    group: int = 0
    """The group of layers that it holds. See `KvLayout`."""


class PageSalt(NamedTuple):
    """What a table's page keys are salted with. Two tables share a page only if they salt it alike."""

    private: str
    shared: str = ""
    shared_tokens: int = 0
    """How many leading tokens other end users may share."""

    def for_page(self, end_token: int) -> str:
        """Returns the salt of the page that ends here. One private token makes the whole page private."""
        return self.shared if end_token <= self.shared_tokens else self.private


class CachedPages(NamedTuple):
    """Pages that a table can start from, and the `computed` and `dropped` that it then has."""

    keys: list[PageKey | None]
    """One for each entry of the table. It is None where a page lies behind a sliding window."""
    computed: int
    dropped: int = 0


class Tier(Protocol):
    """Where the target's cached pages are offloaded to when they leave the pool."""

    pages: int
    protected: set[PageKey]
    """Pages that are about to be loaded, so that no save may evict them."""

    def holds(self, key: PageKey) -> bool:
        """Returns whether the page is here, and counts that as a use of it."""

    def __contains__(self, key: PageKey) -> bool: ...

    def save(self, key: PageKey, page: int) -> None:
        """Starts to copy a page out of the pool. A full tier may decline it."""

    def load(self, key: PageKey, page: int) -> None:
        """Starts to copy the key's content into a page of the pool."""

    def discard(self, key: PageKey) -> None: ...

    def wait(self) -> None:
        """Makes all later work on the pool wait for the copies so far."""


class PagePool:
    """Allocates KV pages by reference count, and is the prefix cache's index. It is vLLM's block pool."""

    def __init__(self, pages: int, tier: Tier | None = None) -> None:
        self.pages = pages
        self.tier = tier
        self._empty = list(reversed(range(pages)))
        """Free pages without content. It is a stack, so that a quiet engine keeps using the same memory."""
        self._evictable: OrderedDict[int, PageKey] = OrderedDict()
        """Free pages that are still cached, least recently used first."""
        self._bookmarked: OrderedDict[int, PageKey] = OrderedDict()
        """The same, for those with a bookmark. They are evicted only when there are no others."""
        self._bookmarks = Counter[PageKey]()
        self._references = [0] * pages
        self._keys: dict[int, PageKey] = {}
        self._by_key: dict[PageKey, int] = {}
        self.reclaimable_tables: dict[PageTable, None] = {}
        """The draft's tables, oldest first. Their pages are taken back as soon as a request needs them."""

    @property
    def free(self) -> int:
        """How many pages no table holds."""
        return len(self._empty) + len(self._evictable) + len(self._bookmarked)

    @property
    def cached(self) -> int:
        """How many free pages have content that can still be shared."""
        return len(self._evictable) + len(self._bookmarked)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.pages

    def references(self, page: int) -> int:
        return self._references[page]

    def take(self) -> int:
        """Allocates a free page. If none is empty, that evicts the least recently used cached page."""
        page = self._empty.pop() if self._empty else (self._evictable or self._bookmarked).popitem(last=False)[0]
        self.uncache(page)
        self._references[page] = 1
        return page

    def release(self, page: int) -> None:
        """Drops one reference to a page."""
        assert self._references[page] > 0, f"page {page} was freed twice"
        self._references[page] -= 1
        if self._references[page]:
            return
        key = self._keys.get(page)
        if key is None:
            self._empty.append(page)
        elif self._bookmarks and key in self._bookmarks:
            self._bookmarked[page] = key
        else:
            self._evictable[page] = key

    def add_bookmarks(self, keys: Iterable[PageKey]) -> None:
        """Marks pages, whether or not they exist yet, to be evicted after all others once they have been released."""
        self._bookmarks.update(keys)

    def remove_bookmarks(self, keys: Iterable[PageKey]) -> None:
        """Undoes `add_bookmarks`. A free page that loses its last bookmark counts as just used."""
        for key in keys:
            self._bookmarks[key] -= 1
            if not self._bookmarks[key]:
                del self._bookmarks[key]
                page = self._by_key.get(key, NO_PAGE)
                if self._bookmarked.pop(page, None):
                    self._evictable[page] = key

    def make_room(self, pages: int) -> bool:
        """Empties reclaimable tables, newest first, until `pages` are free.

        If all of them together would not be enough, it empties none and returns False.
        """
        missing = pages - self.free
        if missing > 0:
            tables = self.reclaimable_tables
            # The sum is a quick upper bound.
            if missing > sum(len(table.pages) for table in tables) or missing > count_pages(tables):
                return False
        while pages > self.free:
            next(reversed(self.reclaimable_tables)).truncate(0)
        return True

    def key_of(self, page: int) -> PageKey | None:
        return self._keys.get(page)

    def holds(self, key: PageKey) -> bool:
        """Returns whether the pool or the tier has the key's page. In the tier, that counts as a use of it."""
        return key in self._by_key or bool(self.tier and self.tier.holds(key))

    def __contains__(self, key: PageKey) -> bool:
        """Like `holds`, but it changes nothing, so any thread may ask."""
        return key in self._by_key or (self.tier is not None and key in self.tier)

    def in_use(self, keys: Iterable[PageKey | None]) -> int:
        """Returns how many of the keys' pages some table holds, so that sharing them would take no free page."""
        return sum(key in self._by_key and self._references[self._by_key[key]] > 0 for key in keys)

    def cache_page(self, page: int, key: PageKey) -> int:
        """Caches a page under `key`, and returns the page that the caller holds from then on.

        If the same content is cached already, that is the existing page, and the caller's own is released.
        """
        existing = self.share(key)
        if existing is not None:
            self.release(page)
            return existing
        self._keys[page] = key
        self._by_key[key] = page
        return page

    def share(self, key: PageKey) -> int | None:
        """Adds a reference to the key's page and returns it, or returns None if it is not in the pool."""
        page = self._by_key.get(key)
        if page is not None:
            if not self._references[page]:
                self._unqueue(page)
            self._references[page] += 1
        return page

    def swap_in(self, key: PageKey) -> int | None:
        """Loads the key's content from the tier into a new page. Returns None if either of them is lacking."""
        if not self.tier or not self.free or not self.tier.holds(key):
            return None
        self.tier.protected.add(key)
        page = self.take()
        self.tier.load(key, page)
        self.tier.wait()
        return self.cache_page(page, key)

    def uncache(self, page: int) -> None:
        """Takes an unshared page out of the cache, so that it may be written. The tier gets a copy of a target's."""
        key = self._keys.pop(page, None)
        if key:
            del self._by_key[key]
            if self.tier and key.kind != PageKind.DRAFT:
                self.tier.save(key, page)
                self.tier.wait()

    def discard(self, key: PageKey) -> None:
        """Forgets a key, in the pool and in the tier. Tables that hold its page keep it."""
        if self.tier:
            self.tier.discard(key)
        page = self._by_key.pop(key, None)
        if page is not None:
            del self._keys[page]
            if not self._references[page]:
                self._unqueue(page)
                self._empty.append(page)

    def discard_all(self, kind: PageKind) -> None:
        for key in [key for key in self._by_key if key.kind == kind]:
            self.discard(key)

    def save_ahead(self, pages: int) -> None:
        """Starts to offload the cached pages among the next `pages` to be taken, so that `take` need not wait."""
        if not self.tier:
            return
        pages = min(pages, self.tier.pages // 4)  # With more, each call would evict what the one before had saved.
        for page, key in islice(self._evictable.items(), max(0, pages - len(self._empty))):
            if key.kind != PageKind.DRAFT:
                self.tier.save(key, page)

    def _unqueue(self, page: int) -> None:
        """Takes a free, cached page out of the line for eviction."""
        if not self._evictable.pop(page, None):
            del self._bookmarked[page]


class PageTable:
    """One sequence's pages for one model, which vLLM calls a block table.

    A slot holds one token's KV, and slot `i` is in `pages[i // page_tokens]`. A model with a sliding window has a
    `WindowedTable` instead, whose `pages` are as `KvLayout` describes.
    """

    groups = 1
    """How many pages a block of `page_tokens` takes."""
    window_blocks: tuple[int | None, ...] = (None,)
    """For each group with a window, how many blocks before its own a token may attend to."""

    def __init__(
        self, pool: PagePool, page_tokens: int, *, reclaimable: bool = False, salt: PageSalt | None = None
    ) -> None:
        self.pool = pool
        self.page_tokens = page_tokens
        self.reclaimable = reclaimable
        """Whether the pool may empty this table to make room, as it may a draft's."""
        self.salt = salt
        """Without one, a table shares nothing."""
        self.pages = array("q")
        self.slots = 0
        """How many leading slots it has taken pages for."""
        self.computed = 0
        """How many leading slots hold the sequence's own tokens. Slots past them are scratch space for a tree."""
        self.dropped = 0
        """How many tokens have been evicted. For a new token, slot = position - dropped."""
        self.order: NDArray[np.int64] = np.arange(0)
        """While any tokens are dropped, the position of the token in each slot that the last eviction left."""
        self.keys: list[PageKey] = []
        """The prefix hashes of the first group's full pages, as far as they have been needed."""
        self.num_cached_pages = 0
        """How many leading blocks have been put in the prefix cache."""
        self.swapped: CachedPages | None = None
        """While the sequence is preempted, where its pages may be found again."""

    @property
    def num_computed_tokens(self) -> int:
        """The position of the next token to compute."""
        return self.computed + self.dropped

    def first_block(self, group: int, block: int) -> int:
        """The first block that the group's layers read for a token in `block`."""
        window = self.window_blocks[group]
        return 0 if window is None else max(0, block - window)

    def holds_context(self, slot: int) -> bool:
        """Whether it has given back none of the pages that a token in this slot attends to."""
        return True

    def pages_needed(self, slots: int, computed: int = 0) -> int:
        """Returns how many pages it would hold after starting from `computed` slots and growing to `slots`."""
        return -(-slots // self.page_tokens)

    def pages_short(self, slots: int) -> int:
        """Returns how many more pages it needs to have `slots` in all."""
        return max(0, -(-slots // self.page_tokens) - len(self.pages))

    def grow(self, slots: int) -> bool:
        """Takes free pages to have `slots` in all. If there are too few, it takes none and returns False."""
        if slots <= self.slots:
            return True
        missing = self.pages_short(slots)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            self.pages.append(self.pool.take())
        self.slots += missing * self.page_tokens
        if self.reclaimable:
            self.pool.reclaimable_tables.setdefault(self)
        return True

    def start_from(self, pages: list[int], computed: int) -> None:
        """Takes over, while it is empty, a reference to each of the pages that hold its first `computed` slots."""
        self.pages.extend(pages)
        self.slots = len(pages) // self.groups * self.page_tokens
        self.computed = computed
        if self.reclaimable and pages:
            self.pool.reclaimable_tables.setdefault(self)

    def slide(self) -> None:
        """Releases the pages that lie behind a sliding window."""

    def truncate(self, slots: int) -> None:
        """Releases the pages that the first `slots` do not need.

        The last page goes first, so that the cache evicts the end of a prefix before its beginning.
        """
        if self.computed > slots:
            self.computed = slots
        while self.slots - self.page_tokens >= slots:
            self.pool.release(self.pages.pop())
            self.slots -= self.page_tokens
        if not self.pages:
            self._reset()

    def _reset(self) -> None:
        self.dropped = 0
        self.num_cached_pages = 0
        self.pool.reclaimable_tables.pop(self, None)


def count_pages(tables: Iterable[PageTable]) -> int:
    """Counts the pages that the tables hold: each once, however many of them share it."""
    pages = set[int]().union(*(table.pages for table in tables))
    return len(pages) - (NO_PAGE in pages)
