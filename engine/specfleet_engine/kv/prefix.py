"""Prefix caching: finds, attaches and caches a table's pages by their content. It also swaps out a preempted table."""

import hashlib
import secrets
from array import array
from collections.abc import Iterator
from itertools import takewhile

from specfleet_engine.kv.pool import CachedPages, PageKey, PageKind, PageTable


def find(table: PageTable, tokens: list[int], spare: int = 1) -> CachedPages:
    """Returns the cached pages that an empty table can start from.

    Those are the pages that it swapped out, or else the longest cached prefix of `tokens`. That prefix leaves out the
    last `spare` tokens, which must be computed to get their logits.
    """
    holds = table.pool.holds
    page_tokens = table.page_tokens
    swapped = table.swapped
    if swapped:
        keys = list(takewhile(holds, swapped.keys))
        if len(keys) == len(swapped.keys):
            return swapped
        if keys and not swapped.dropped:  # After an eviction, slots are not positions, so a part is of no use.
            return CachedPages(keys, len(keys) * page_tokens)
    keys = list(takewhile(holds, _page_keys(table, tokens, 0, (len(tokens) - spare) // page_tokens)))
    return CachedPages(keys, len(keys) * page_tokens)


def attach(table: PageTable, found: CachedPages) -> None:
    """Gives an empty table the pages that `find` returned, and swaps in those that are in the tier.

    If a page cannot be had after all, the table starts from those before it.
    """
    pool = table.pool
    # The pages in the pool are referenced first, or swapping in another could evict them.
    shared = [pool.share(key) for key in found.keys]
    if pool.tier:
        pool.tier.protected = {key for key, page in zip(found.keys, shared, strict=True) if page is None}
    for key, shared_page in zip(found.keys, shared, strict=True):
        page = pool.swap_in(key) if shared_page is None else shared_page
        if page is None:
            break
        table.pages.append(page)
    for page in reversed(shared[len(table.pages) :]):
        if page is not None:
            pool.release(page)
    if table.reclaimable and table.pages:
        pool.reclaimable_tables.setdefault(table)
    discard_swapped(table)
    table.computed = min(found.computed, table.slots)
    table.dropped = found.dropped
    if found.dropped and table.computed < found.computed:
        table.truncate(0)
    table.num_cached_pages = len(list(takewhile(pool.key_of, table.pages)))


def cache_pages(table: PageTable, tokens: list[int]) -> None:
    """Puts the table's newly filled pages into the prefix cache.

    The last token is left out even where speculation has computed it, so that hits do not depend on K.
    """
    first = table.num_cached_pages
    if table.computed < (first + 1) * table.page_tokens:  # as in most steps
        return
    full_pages = min(table.computed, len(tokens) - 1) // table.page_tokens
    if full_pages > first and not table.dropped:
        for index, key in enumerate(_page_keys(table, tokens, first, full_pages), first):
            table.pages[index] = table.pool.cache_page(table.pages[index], key)
        table.num_cached_pages = full_pages


def swap_out(table: PageTable) -> None:
    """Frees a preempted table's pages, and leaves them cached so that `find` may return them when it resumes."""
    pool = table.pool
    if table.computed and (pool.tier or table.salt is not None):
        keys = []
        for page in table.pages[: -(-table.computed // table.page_tokens)]:
            key = pool.key_of(page)
            if not key:
                key = PageKey(PageKind.SWAPPED, secrets.token_bytes(16))
                pool.cache_page(page, key)
            keys.append(key)
        table.swapped = CachedPages(keys, table.computed, table.dropped)
    table.truncate(0)


def discard_swapped(table: PageTable) -> None:
    """Forgets the swapped-out pages that only this table could have found."""
    for key in table.swapped.keys if table.swapped else ():
        if key.kind == PageKind.SWAPPED:
            table.pool.discard(key)
    table.swapped = None


def _page_keys(table: PageTable, tokens: list[int], first: int, end: int) -> Iterator[PageKey]:
    """Yields the keys of the pages from `first` up to `end`, and none for a table without a salt.

    digest[i] = sha256(digest[i - 1] + the tokens of page i + the salt of page i). So a key stands for the model, the
    cache scope and every token up to the end of its page.
    """
    if table.salt is None:
        return
    keys = table.keys
    page_tokens = table.page_tokens
    kind = PageKind.DRAFT if table.reclaimable else PageKind.TARGET
    for index in range(first, end):
        while len(keys) <= index:
            parent_digest = keys[-1].digest if keys else bytes(32)
            start = len(keys) * page_tokens
            content = array("q", tokens[start : start + page_tokens]).tobytes()
            salt = table.salt.for_page(start + page_tokens).encode()
            keys.append(PageKey(kind, hashlib.sha256(parent_digest + content + salt).digest()))
        yield keys[index]
