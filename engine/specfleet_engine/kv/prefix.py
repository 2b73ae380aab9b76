"""Finds, shares and publishes a table's pages by their content, and parks those of a preempted sequence."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator
from itertools import takewhile

from specfleet_engine.kv.pool import CachedPages, PageKey, PageKind, PageTable


def find(table: PageTable, tokens: list[int], spare: int = 1) -> CachedPages:
    """What an empty table can start from. Of another's pages, it takes none with any of the last `spare` tokens."""
    holds, size = table.pool.holds, table.page_tokens
    if swapped := table.swapped:
        keys = list(takewhile(holds, swapped.keys))
        if len(keys) == len(swapped.keys):
            return swapped
        if keys and not swapped.dropped:
            return CachedPages(keys, len(keys) * size)
    keys = list(takewhile(holds, _keys(table, tokens, 0, (len(tokens) - spare) // size)))
    return CachedPages(keys, len(keys) * size)


def attach(table: PageTable, found: CachedPages) -> None:
    """If a page cannot be had after all, the table starts from those before it."""
    pool = table.pool
    shared = [pool.share(key) for key in found.keys]  # first, or a fetch could take their place
    if pool.tier:
        pool.tier.wanted = {key for key, page in zip(found.keys, shared, strict=True) if page is None}
    for key, page in zip(found.keys, shared, strict=True):
        if (page := pool.fetch(key) if page is None else page) is None:
            break
        table.pages.append(page)
    for page in reversed(shared[len(table.pages) :]):
        if page is not None:
            pool.release(page)
    discard_swapped(table)
    table.computed, table.dropped = min(found.computed, table.slots), found.dropped
    if found.dropped and table.computed < found.computed:
        table.truncate(0)
    table.published = len(list(takewhile(pool.key_of, table.pages)))


def cache_pages(table: PageTable, tokens: list[int]) -> None:
    """The last token is left out even where speculation has computed it, so hits do not depend on K."""
    whole = min(table.computed, len(tokens) - 1) // table.page_tokens
    if whole > table.published and not table.dropped:
        for index, key in enumerate(_keys(table, tokens, table.published, whole), table.published):
            table.pages[index] = table.pool.cache_page(table.pages[index], key)
        table.published = whole


def swap_out(table: PageTable) -> None:
    """Frees the pages, under keys by which the table may find them again."""
    pool, keys = table.pool, []
    if table.computed and (pool.tier or table.salt is not None):
        for page in table.pages[: -(-table.computed // table.page_tokens)]:
            if not (key := pool.key_of(page)):
                pool.cache_page(page, key := PageKey(PageKind.SWAPPED, secrets.token_bytes(16)))
            keys.append(key)
        table.swapped = CachedPages(keys, table.computed, table.dropped)
    table.truncate(0)


def discard_swapped(table: PageTable) -> None:
    for key in table.swapped.keys if table.swapped else ():
        if key.kind == PageKind.SWAPPED:
            table.pool.discard(key)
    table.swapped = None


def _keys(table: PageTable, tokens: list[int], first: int, end: int) -> Iterator[PageKey]:
    """A key stands for the model, the salt and every token up to the end of its page."""
    if table.salt is None:
        return
    keys, size = table.keys, table.page_tokens
    for index in range(first, end):
        while len(keys) <= index:
            before = keys[-1].digest if keys else hashlib.sha256(table.salt.encode()).digest()
            content = array("q", tokens[len(keys) * size : (len(keys) + 1) * size]).tobytes()
            keys.append(
                PageKey(
                    PageKind.DRAFT if table.reclaimable else PageKind.TARGET, hashlib.sha256(before + content).digest()
                )
            )
        yield keys[index]
