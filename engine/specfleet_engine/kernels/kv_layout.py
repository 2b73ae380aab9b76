"""Divides a model's layers into groups, so that those with a sliding window can give back the pages behind it.

A page holds one group's layers, and a block is the pages of all groups for the same tokens. A page table lists its
blocks in order: group `g` of block `b` is entry `b * groups + g`. Without a sliding window there is one group.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

MAX_GROUPS = 8
"""Each group lengthens every page table, which each pass must copy."""
NO_PAGE = -1
"""A page table's entry for a page that lies behind its group's window, or too far ahead. No kernel may follow it."""


@dataclass(frozen=True)
class KvLayout:
    """Which layers share a page, and how many tokens each group must keep."""

    groups: tuple[tuple[int, ...], ...]
    """The layers of each group, in rising order."""
    windows: tuple[int | None, ...]
    """The widest sliding window in each group, or None if it keeps every token. The first group keeps most."""
    token_bytes: int
    """What one token takes of a page: the largest group's KV, and `state_bytes`."""
    state_bytes: int = 0
    """The hidden state that a trained head keeps for each token, behind the KV in the first group's pages."""

    @classmethod
    def single(cls, layer_bytes: Sequence[int]) -> "KvLayout":
        """One group that keeps every token."""
        return cls((tuple(range(len(layer_bytes))),), (None,), sum(layer_bytes))

    @classmethod
    def choose(
        cls, windows: Sequence[int | None], layer_bytes: Sequence[int], max_len: int, state_bytes: int = 0
    ) -> "KvLayout":
        """The layout that takes least memory, given each layer's window and its KV for a token.

        A group that does not fill its pages wastes memory in a short sequence, and a layer whose group keeps more than
        it needs does in a long one. So this minimises the product of the bytes of one token and of `max_len` tokens.
        """
        kept = [min(window or max_len, max_len) for window in windows]
        layouts = []
        for groups in _groupings(kept, layer_bytes):
            widest = [max(kept[layer] for layer in group) for group in groups]
            if state_bytes:  # the head may catch up from the first token at any time
                widest[0] = max_len
            layout = cls(
                groups=tuple(tuple(sorted(group)) for group in groups),
                windows=tuple(tokens if tokens < max_len else None for tokens in widest),
                token_bytes=state_bytes + max(sum(layer_bytes[layer] for layer in group) for group in groups),
                state_bytes=state_bytes,
            )
            layouts.append(layout)
        return min(layouts, key=lambda each: (each.sequence_bytes(1) * each.sequence_bytes(max_len), len(each.groups)))

    @property
    def slides(self) -> bool:
        """Whether any group gives back pages."""
        return any(self.windows)

    def place(self, layer: int) -> tuple[int, int]:
        """The layer's group, and its index in that."""
        return next((group, layers.index(layer)) for group, layers in enumerate(self.groups) if layer in layers)

    def sequence_bytes(self, tokens: int) -> int:
        """The memory that the groups must keep of so many tokens, before it is rounded to pages."""
        return self.token_bytes * sum(min(tokens, window or tokens) for window in self.windows)

    def window_blocks(self, page_tokens: int) -> tuple[int | None, ...]:
        """For each group with a window, how many blocks before its own a token may attend to."""
        return tuple(window and math.ceil((window - 1) / page_tokens) for window in self.windows)

    def sequence_pages(self, tokens: int, page_tokens: int, pass_tokens: int = 1) -> int:
        """The most pages that a sequence of so many tokens holds, while it computes up to `pass_tokens` at once.

        A group with a window holds that, one block of slack behind it, the block in use, and room for the next pass.
        """
        blocks = math.ceil(tokens / page_tokens)
        extra_blocks = 2 + math.ceil(pass_tokens / page_tokens)
        windows = self.window_blocks(page_tokens)
        return sum(blocks if window is None else min(blocks, window + extra_blocks) for window in windows)


def _groupings(kept: Sequence[int], layer_bytes: Sequence[int]) -> Iterator[list[list[int]]]:
    """Yields ways to group the layers: for each size of a group, a first fit of the layers that keep most first."""
    order = sorted(range(len(kept)), key=lambda layer: (-kept[layer], -layer_bytes[layer]))
    for group_bytes in accumulate(layer_bytes[layer] for layer in order):
        groups: list[list[int]] = []
        room: list[int] = []
        for layer in order:
            index = next((index for index, left in enumerate(room) if left >= layer_bytes[layer]), len(room))
            if index == len(room):
                groups.append([])
                room.append(group_bytes)
            groups[index].append(layer)
            room[index] -= layer_bytes[layer]
        if len(groups) <= MAX_GROUPS:
            yield groups
