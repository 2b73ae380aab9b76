"""The draft lengths that a step chooses from."""

_EAGER_LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_GRAPH_LENGTHS = (0, 1, 2, 4, 8, 16, 32)
"""With CUDA graphs there are fewer, since each length adds its own to the start-up time and the memory."""
_GRAPH_TOKENS = 256
"""Whole graphs are captured for drafts in steps of up to this many tokens. A larger step hides its launches."""


def lengths_up_to(max_length: int, *, graphs: bool) -> list[int]:
    """Rising, from 0 to `max_length` itself, which the operator must see reached before it raises K."""
    return [length for length in (_GRAPH_LENGTHS if graphs else _EAGER_LENGTHS) if length < max_length] + [max_length]


def batch_size_table(largest_k: int, max_sequences: int) -> list[tuple[int, int, int]]:
    """A value for vLLM's `num_speculative_tokens_per_batch_size`, as (first batch size, last batch size, length).

    Our scheduler overrules the table. vLLM still captures graphs only for the lengths in it, each up to its last batch
    size, so every length gets a row that ends as late as is useful.
    """
    rows: list[tuple[int, int, int]] = []
    last = max_sequences
    lengths = lengths_up_to(largest_k, graphs=True)[-max_sequences:]
    for length, longer in zip(lengths, [*lengths[1:], None], strict=True):
        first = 1 if longer is None else min(last, _GRAPH_TOKENS // (longer + 1) + 1)
        rows.insert(0, (first, last, length))
        last = first - 1
    return rows
