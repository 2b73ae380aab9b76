"""The C library's heap."""

import ctypes


def trim_heap() -> None:
    """Returns freed memory to the system. glibc otherwise keeps the holes between live blocks."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(ctypes.c_size_t(0))
