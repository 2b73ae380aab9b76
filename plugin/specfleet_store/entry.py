"""A file in a listing of any kind of store."""

from typing import NamedTuple


class Entry(NamedTuple):
    key: str
    size_bytes: int
    modified_at: float
    """In seconds since the epoch."""
