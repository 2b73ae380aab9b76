"""One pool of pages for every model, and each sequence's table into it. No tensor is touched here.

A page with a key is read-only, and any table may share it. When the last one lets go, it counts as free but keeps its
content until it is needed for something else, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Iterable
from enum import IntEnum, auto
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class PageKind(IntEnum):
    TARGET = auto()
    DRAFT = auto()
    SWAPPED = auto()
    """Known only to the preempted sequence that it belongs to."""


class PageKey(NamedTuple):
    kind: PageKind
    digest: bytes


class CachedPages(NamedTuple):
    """Pages that a table can start from, and its `computed` and `dropped` if it does."""

    keys: list[PageKey]
    computed: int
    dropped: int = 0


class Tier(Protocol):
    """Where the target's keyed pages go when they leave the pool."""

    pages: int
    wanted: set[PageKey]
    """About to be loaded, so no save may push them out."""

    def holds(self, key: PageKey) -> bool: ...

    def __contains__(self, key: PageKey) -> bool: ...

    def save(self, key: PageKey, page: int) -> None: ...

    def load(self, key: PageKey, page: int) -> None: ...

    def discard(self, key: PageKey) -> None: ...

    def wait(self) -> None:
        """No later work on the pool overtakes the copies so far."""


class PagePool:
    def __init__(self, pages: int, tier: Tier | None = None) -> None:
        self.pages, self.tier = pages, tier
        self._blank = list(reversed(range(pages)))  # a stack, so that a quiet engine keeps using the same memory
        self._idle: OrderedDict[int, PageKey] = OrderedDict()
        self._references = [0] * pages
        self._keys: dict[int, PageKey] = {}
        self._by_key: dict[PageKey, int] = {}
        self.reclaimable_tables: dict[PageTable, None] = {}
        """Tables whose pages go back as soon as a request needs them, oldest first."""

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def cached(self) -> int:
        """Free pages whose content can still be shared."""
        return len(self._idle)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.pages

    def references(self, page: int) -> int:
        return self._references[page]

    def take(self) -> int:
        page = self._blank.pop() if self._blank else self._idle.popitem(last=False)[0]
        self.withdraw(page)
        self._references[page] = 1
        return page

    def release(self, page: int) -> None:
        assert self._references[page] > 0, f"page {page} was freed twice"
        self._references[page] -= 1
        if self._references[page]:
            return
        if page in self._keys:
            self._idle[page] = self._keys[page]
        else:
            self._blank.append(page)

    def make_room(self, pages: int) -> bool:
        """Calls in loans until `pages` are free. If all of them would not be enough, it calls in none."""
        if (short := pages - self.free) > 0:
            loans = [table.pages for table in self.reclaimable_tables]
            if short > sum(map(len, loans)) or short > len(set[int]().union(*loans)):
                return False
        while pages > self.free:
            next(reversed(self.reclaimable_tables)).truncate(0)
        return True

    def key_of(self, page: int) -> PageKey | None:
        return self._keys.get(page)

    def holds(self, key: PageKey) -> bool:
        return key in self._by_key or bool(self.tier and self.tier.holds(key))

    def __contains__(self, key: PageKey) -> bool:
        """Like `holds`, but it changes nothing, so any thread may ask."""
        return key in self._by_key or (self.tier is not None and key in self.tier)

    def in_use(self, keys: Iterable[PageKey]) -> int:
        """How many of the keys' pages a table could share without taking a free one."""
        return sum(key in self._by_key and self._by_key[key] not in self._idle for key in keys)

    def cache_page(self, page: int, key: PageKey) -> int:
        """Gives the page to hold from now on: another one, if the same content is here already."""
        if (twin := self.share(key)) is not None:
            self.release(page)
            return twin
        self._keys[page], self._by_key[key] = key, page
        return page

    def share(self, key: PageKey) -> int | None:
        if (page := self._by_key.get(key)) is not None:
            self._idle.pop(page, None)
            self._references[page] += 1
        return page

    def fetch(self, key: PageKey) -> int | None:
        """Brings a page back from the tier."""
        if not self.tier or not self.free or not self.tier.holds(key):
            return None
        self.tier.wanted.add(key)
        page = self.take()
        self.tier.load(key, page)
        self.tier.wait()
        return self.cache_page(page, key)

    def withdraw(self, page: int) -> None:
        """Makes a page that nobody shares writable, and leaves its content to the tier."""
        if key := self._keys.pop(page, None):
            del self._by_key[key]
            if self.tier and key.kind != PageKind.DRAFT:
                self.tier.save(key, page)
                self.tier.wait()

    def discard(self, key: PageKey) -> None:
        if self.tier:
            self.tier.discard(key)
        if (page := self._by_key.pop(key, None)) is not None:
            del self._keys[page]
            if self._idle.pop(page, None):
                self._blank.append(page)

    def discard_all(self, kind: PageKind) -> None:
        for key in [key for key in self._by_key if key.kind == kind]:
            self.discard(key)

    def save_ahead(self, pages: int) -> None:
        """Starts to copy out those of the next `pages` to be taken that have content."""
        pages = min(pages, self.tier.pages // 4) if self.tier else 0  # or each round would push out the last
        for page, key in islice(self._idle.items(), max(0, pages - len(self._blank))):
            if self.tier and key.kind != PageKind.DRAFT:
                self.tier.save(key, page)


class PageTable:
    """One sequence's pages for one model. Slot `i` is in page `i // page_tokens`."""

    def __init__(self, pool: PagePool, page_tokens: int, *, reclaimable: bool = False, salt: str | None = None) -> None:
        self.pool, self.page_tokens, self.reclaimable = pool, page_tokens, reclaimable
        self.salt = salt
        """Tables share pages only if their salts are equal. Without one, a table shares nothing."""
        self.pages: list[int] = []
        self.computed = 0
        """Leading slots that hold the sequence's own tokens. Slots past them are scratch space for a tree."""
        self.dropped = 0
        """Evicted tokens. A new token's slot is its position less this."""
        self.order: NDArray[np.int64] = np.arange(0)
        """While any are dropped, the positions of the slots that the last eviction left."""
        self.keys: list[PageKey] = []
        """The keys of the sequence's whole pages, as far as they have been needed."""
        self.published = 0
        self.swapped: CachedPages | None = None

    @property
    def slots(self) -> int:
        return len(self.pages) * self.page_tokens

    @property
    def num_computed_tokens(self) -> int:
        """The position of the next token to compute."""
        return self.computed + self.dropped

    def pages_short(self, slots: int) -> int:
        return max(0, -(-slots // self.page_tokens) - len(self.pages))

    def grow(self, slots: int) -> bool:
        """Takes free pages for `slots` in all, or takes none."""
        short = self.pages_short(slots)
        if short > self.pool.free:
            return False
        self.pages += [self.pool.take() for _ in range(short)]
        if self.reclaimable and self.pages:
            self.pool.reclaimable_tables.setdefault(self)
        return True

    def truncate(self, slots: int) -> None:
        """The last page goes first, so that the cache keeps a prefix longer than what follows it."""
        self.computed = min(self.computed, slots)
        while self.slots - self.page_tokens >= slots:
            self.pool.release(self.pages.pop())
        if not self.pages:
            self.dropped = self.published = 0
            self.pool.reclaimable_tables.pop(self, None)
