"""Prefix caching: finds, attaches and caches a table's pages by their content. It also swaps out a preempted table.

A table can start from a prefix if each group has the pages that the next token attends to: all of them, or those in
its sliding window.
"""

import hashlib
import secrets
from array import array
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from specfleet_engine.kernels.kv_layout import NO_PAGE
from specfleet_engine.kv.pool import CachedPages, PageKey, PageKind, PageTable
from specfleet_engine.kv.windowed_table import WindowedTable

_Present = Callable[[int], bool]
"""Whether the page at this entry of a page table can be had."""


def find(table: PageTable, tokens: list[int], spare: int = 1) -> CachedPages:
    """Returns the cached pages that an empty table can start from.

    Those are the pages that it swapped out, or else the longest cached prefix of `tokens`. That prefix leaves out the
    last `spare` tokens, which must be computed to get their logits.
    """
    if table.swapped and (found := still_cached(table, table.swapped)).keys:
        return found
    if table.salt is None:
        return CachedPages([], 0)
    key_at = partial(_page_key, table, tokens)
    holds = table.pool.holds
    blocks = max(0, len(tokens) - spare) // table.page_tokens
    if not isinstance(table, WindowedTable):  # The general way gives the same, but visits each page twice.
        keys: list[PageKey | None] = [*takewhile(holds, map(key_at, range(blocks)))]
        return CachedPages(keys, len(keys) * table.page_tokens)
    blocks = _longest_start(table, blocks, lambda at: holds(key_at(at)))
    return pages_up_to(table, blocks * table.page_tokens, key_at)


def still_cached(table: PageTable, pages: CachedPages) -> CachedPages:
    """Returns `pages` if they are all still cached, or else the longest part of them that a table can start from."""
    present = [key is not None and table.pool.holds(key) for key in pages.keys]
    if sum(present) + pages.keys.count(None) == len(present):
        return pages
    if pages.dropped:  # After an eviction, slots are not positions, so a part is of no use.
        return CachedPages([], 0)
    blocks = _longest_start(table, pages.computed // table.page_tokens, present.__getitem__)
    return pages_up_to(table, blocks * table.page_tokens, pages.keys.__getitem__)


def pages_up_to(table: PageTable, computed: int, key_at: Callable[[int], PageKey | None]) -> CachedPages:
    """Lists the pages that a table needs to go on after `computed` slots. `key_at` gives the key of each such entry."""
    groups = table.groups
    keys: list[PageKey | None] = [None] * (-(-computed // table.page_tokens) * groups)
    for group in range(groups):
        first = table.first_block(group, computed // table.page_tokens) * groups + group
        keys[first::groups] = map(key_at, range(first, len(keys), groups))
    return CachedPages(keys, computed)


def attach(table: PageTable, found: CachedPages) -> None:
    """Gives an empty table the pages that `find` returned, and swaps in those that are in the tier.

    If a page cannot be had after all, the table starts from those before it.
    """
    pool = table.pool
    # The pages in the pool are referenced first, or swapping in another could evict them.
    pages = [None if key is None else pool.share(key) for key in found.keys]
    offloaded = {at: key for at, key in enumerate(found.keys) if key and pages[at] is None}
    if pool.tier:
        pool.tier.protected = set(offloaded.values())
    computed = found.computed
    for at, key in offloaded.items():
        pages[at] = pool.swap_in(key)
        if pages[at] is None:
            blocks = 0 if found.dropped else computed // table.page_tokens
            computed = _longest_start(table, blocks, lambda at: pages[at] is not None) * table.page_tokens
            break
    end = -(-computed // table.page_tokens) * table.groups
    for page in reversed(pages[end:]):
        if page is not None:
            pool.release(page)
    table.start_from([NO_PAGE if page is None else page for page in pages[:end]], computed)
    table.dropped = found.dropped if computed == found.computed else 0
    discard_swapped(table)
    uncached = (at for at, page in enumerate(table.pages) if page != NO_PAGE and not pool.key_of(page))
    table.num_cached_pages = next(uncached, end) // table.groups


def bookmark_windows(table: PageTable, tokens: list[int], prompt_tokens: int) -> None:
    """Has the pool keep, while a table that has just started lasts, the windows that others are likely to start from.

    They are given back long before the table's other pages, and would be evicted first. They lie where the table has
    started, where its tokens leave the cached ones, and at the ends of the shared part and of the prompt.
    """
    if not isinstance(table, WindowedTable) or table.salt is None:
        return
    key_at = partial(_page_key, table, tokens)
    last_block = (prompt_tokens - 1) // table.page_tokens
    branch = _full_blocks(table, last_block, lambda at: key_at(at) in table.pool)
    ends = {table.computed // table.page_tokens, branch, table.salt.shared_tokens // table.page_tokens, last_block}
    entries = {
        block * table.groups + group
        for end in ends
        for group, window in enumerate(table.window_blocks)
        if window is not None
        for block in range(table.first_block(group, end), min(end, len(tokens) // table.page_tokens))
    }
    table.bookmark([key_at(at) for at in sorted(entries)])


def cache_pages(table: PageTable, tokens: list[int]) -> None:
    """Puts the table's newly filled pages into the prefix cache, and then gives back those behind a sliding window.

    The last token is left out even where speculation has computed it, so that hits do not depend on K.
    """
    first = table.num_cached_pages
    full_pages = min(table.computed, len(tokens) - 1) // table.page_tokens
    if full_pages <= first or table.dropped:
        return
    if table.salt is not None:
        for at in range(first * table.groups, full_pages * table.groups):
            if table.pages[at] != NO_PAGE:
                table.pages[at] = table.pool.cache_page(table.pages[at], _page_key(table, tokens, at))
    table.num_cached_pages = full_pages
    table.slide()


def swap_out(table: PageTable) -> None:
    """Frees a preempted table's pages, and leaves them cached so that `find` may return them when it resumes."""
    pool = table.pool

    def key_at(at: int) -> PageKey:
        key = pool.key_of(table.pages[at])
        if not key:
            key = PageKey(PageKind.SWAPPED, secrets.token_bytes(16), at % table.groups)
            pool.cache_page(table.pages[at], key)
        return key

    if table.computed and (pool.tier or table.salt is not None):
        table.swapped = pages_up_to(table, table.computed, key_at)._replace(dropped=table.dropped)
    table.truncate(0)


def discard_swapped(table: PageTable) -> None:
    """Forgets the swapped-out pages that only this table could have found."""
    for key in table.swapped.keys if table.swapped else ():
        if key and key.kind == PageKind.SWAPPED:
            table.pool.discard(key)
    table.swapped = None


def _full_blocks(table: PageTable, blocks: int, present: _Present) -> int:
    """How many of the first `blocks` are present in every group that has no window."""
    for group, window in enumerate(table.window_blocks):
        if window is None:
            entries = range(group, blocks * table.groups, table.groups)
            blocks = next((block for block, at in enumerate(entries) if not present(at)), blocks)
    return blocks


def _longest_start(table: PageTable, blocks: int, present: _Present) -> int:
    """The most blocks, up to `blocks`, after which a table can start."""
    end = _full_blocks(table, blocks, present)
    windows = [(group, window) for group, window in enumerate(table.window_blocks) if window]
    block = end - 1
    while block >= 0 and any(block >= end - window for _, window in windows):
        if not all(present(block * table.groups + group) for group, window in windows if block >= end - window):
            end = block
        block -= 1
    return end


def _page_key(table: PageTable, tokens: list[int], at: int) -> PageKey:
    """The key of the full page at this entry of a table that has a salt.

    digest[i] = sha256(digest[i - 1] + the tokens of block i + the salt of block i). So a key stands for the model, the
    cache scope and every token up to the end of its page.
    """
    assert table.salt is not None
    keys = table.keys
    block, group = divmod(at, table.groups)
    while len(keys) <= block:
        parent_digest = keys[-1].digest if keys else bytes(32)
        start = len(keys) * table.page_tokens
        content = array("q", tokens[start : start + table.page_tokens]).tobytes()
        salt = table.salt.for_page(start + table.page_tokens).encode()
        kind = PageKind.DRAFT if table.reclaimable else PageKind.TARGET
        keys.append(PageKey(kind, hashlib.sha256(parent_digest + content + salt).digest()))
    key = keys[block]
    return PageKey(key.kind, key.digest, group) if group else key
