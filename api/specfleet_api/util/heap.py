"""The C library's heap."""

import ctypes

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def trim_heap() -> None:
    """Returns freed memory to the system. glibc otherwise keeps the holes between live blocks."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(ctypes.c_size_t(0))


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks. It otherwise maps each anew, and the kernel must then zero its pages."""
    set_option = getattr(ctypes.CDLL(None), "mallopt", None)
    if set_option:
        set_option(_M_MMAP_MAX, 0)
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)
