"""One pool of pages for every model, and each sequence's table into it. No tensor is touched here."""


class PagePool:
    def __init__(self, pages: int) -> None:
        self.pages = pages
        self._free = list(reversed(range(pages)))  # a stack, so that a quiet engine keeps using the same memory
        self._references = [0] * pages
        self.on_loan: dict[PageTable, None] = {}
        """Tables whose pages go back as soon as a request needs them, oldest first."""

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.pages

    def take(self) -> int:
        page = self._free.pop()
        self._references[page] = 1
        return page

    def release(self, page: int) -> None:
        assert self._references[page] > 0, f"page {page} was freed twice"
        self._references[page] -= 1
        if not self._references[page]:
            self._free.append(page)

    def make_room(self, pages: int) -> bool:
        """Calls in loans until `pages` are free. If all of them would not be enough, it calls in none."""
        if pages > self.free and pages > self.free + sum(len(table.pages) for table in self.on_loan):
            return False
        while pages > self.free:
            next(reversed(self.on_loan)).truncate(0)
        return True


class PageTable:
    """One sequence's pages for one model. Slot `i` is in page `i // page_tokens`."""

    def __init__(self, pool: PagePool, page_tokens: int, *, loan: bool = False) -> None:
        self.pool, self.page_tokens, self._loan = pool, page_tokens, loan
        self.pages: list[int] = []
        self.computed = 0
        """Leading slots that hold the sequence's own tokens. Slots past them are scratch space for a tree."""

    @property
    def slots(self) -> int:
        return len(self.pages) * self.page_tokens

    def pages_short(self, slots: int) -> int:
        return max(0, -(-slots // self.page_tokens) - len(self.pages))

    def grow(self, slots: int) -> bool:
        """Takes free pages for `slots` in all, or takes none."""
        short = self.pages_short(slots)
        if short > self.pool.free:
            return False
        self.pages += [self.pool.take() for _ in range(short)]
        if self._loan and self.pages:
            self.pool.on_loan.setdefault(self)
        return True

    def truncate(self, slots: int) -> None:
        self.computed = min(self.computed, slots)
        while self.slots - self.page_tokens >= slots:
            self.pool.release(self.pages.pop())
        if not self.pages:
            self.pool.on_loan.pop(self, None)
