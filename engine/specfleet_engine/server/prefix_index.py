"""Tracks which prompt prefixes are in this engine's prefix cache, so that gateways can route by them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from specfleet_gateway.util.prefix_hash import PrefixHashes

if TYPE_CHECKING:
    from specfleet_engine.kv.pool import PageKey, PageTable
    from specfleet_engine.scheduling.sequence import Sequence


class Subscription:
    """The changes to the index that one gateway has yet to be sent."""

    def __init__(self, digests: list[int]) -> None:
        self._changes = dict.fromkeys(digests, True)
        self.changed = asyncio.Event()

    def add(self, digest: int, gained: bool) -> None:
        # Gains and losses of a digest alternate, so a change cancels the one that is still pending.
        if self._changes.pop(digest, None) is None:
            self._changes[digest] = gained

    def take(self) -> dict[int, bool]:
        """Returns and clears the pending changes: True for a digest that was gained, False for one that was lost."""
        changes = self._changes
        self._changes = {}
        self.changed.clear()
        return changes


class PrefixIndex:
    """The prefix hashes of cached prompts. Each is tied to a KV page, and stays for as long as that page is cached.

    Layers with a sliding window give back their pages long before the others, and a prefix is no hit without them. So
    a hash then also needs a page of theirs: its own, or one on the way to the next hash, where a kept window may lie.
    """

    def __init__(self, is_cached: Callable[[PageKey], bool]) -> None:
        self._is_cached = is_cached
        self._page_keys: OrderedDict[int, PageKey | None] = OrderedDict()
        """Each hash's page in the layers that keep every token, if the model has such layers."""
        self._window_keys: dict[int, list[PageKey]] = {}
        self._subscriptions: list[Subscription] = []

    def add(self, hashes: PrefixHashes, sequence: Sequence) -> None:
        """Indexes the prompt of a sequence whose prefill is done.

        Hashes count bytes and pages count tokens, so the page is an estimate:
        prefix_tokens = prefix_bytes * prompt_tokens / prompt_bytes.
        A shared hash is tied to a shared page, and a private one to a private page, since those leave at other times.
        """
        table = sequence.kv
        if table.salt is None:
            return
        shared_pages = table.salt.shared_tokens // table.page_tokens
        keeps_all = table.window_blocks[0] is None
        slides = table.window_blocks[-1] is not None
        for prefix_bytes, digest in hashes.digests.items():
            prefix_tokens = prefix_bytes * sequence.prompt_tokens // hashes.size_bytes
            full_pages = prefix_tokens // table.page_tokens
            if prefix_bytes <= hashes.shared_bytes:
                full_pages = min(full_pages, shared_pages, len(table.keys))
            elif shared_pages < len(table.keys):
                full_pages = min(max(full_pages, shared_pages + 1), len(table.keys))
            else:
                break
            if not full_pages:
                continue
            if slides:
                next_bytes = next((each for each in hashes.digests if each > prefix_bytes), hashes.size_bytes)
                next_pages = next_bytes * sequence.prompt_tokens // hashes.size_bytes // table.page_tokens
                window_keys = _window_keys(table, first=full_pages - 1, end=max(full_pages, next_pages))
                if not any(map(self._is_cached, window_keys)):
                    continue
                self._window_keys[digest] = window_keys
            if digest not in self._page_keys:
                self._publish(digest, gained=True)
            self._page_keys[digest] = table.keys[full_pages - 1] if keeps_all else None
        # Checking more entries than were added keeps the index bounded even when no gateway is watching.
        self.prune(2 * len(hashes.digests))

    def prune(self, count: int) -> None:
        """Checks the next `count` entries in rotation, and drops those whose pages have left the cache."""
        for _ in range(min(count, len(self._page_keys))):
            digest, key = self._page_keys.popitem(last=False)
            has_window = digest not in self._window_keys or any(map(self._is_cached, self._window_keys[digest]))
            if has_window and (key is None or self._is_cached(key)):
                self._page_keys[digest] = key
            else:
                self._window_keys.pop(digest, None)
                self._publish(digest, gained=False)

    def wake_subscribers(self) -> None:
        for subscription in self._subscriptions:
            subscription.changed.set()

    @contextlib.contextmanager
    def subscribe(self) -> Iterator[Subscription]:
        """Follows the index. Everything that it already holds counts as gained."""
        subscription = Subscription(list(self._page_keys))
        self._subscriptions.append(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)

    def _publish(self, digest: int, gained: bool) -> None:
        for subscription in self._subscriptions:
            subscription.add(digest, gained)
        self.wake_subscribers()


def _window_keys(table: PageTable, first: int, end: int) -> list[PageKey]:
    """The keys of these blocks' pages in the last group of layers, which has the narrowest window."""
    return [key._replace(group=table.groups - 1) for key in table.keys[first:end]]
