"""The C library's heap."""

import ctypes


def trim_heap() -> None:
    """Hands freed memory back. glibc keeps the holes between live blocks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
