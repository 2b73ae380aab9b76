"""Binds the C library in csrc. It checks no bounds, so each caller makes the room that the C comments ask for.

An array that C only reads is passed as its bytes, and one that C writes through `writable`.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

from specfleet_api.settings import StartupError
from specfleet_engine.util.c_structs import typed

NODE_FIELDS = 37
"""The length of a `Node` of csrc/forest.h, in words of 8 bytes."""

writable: Callable[[Any], object] = (ctypes.c_char * 0).from_buffer
"""Points to the memory of a contiguous array, and keeps the array alive."""


class Forest(ctypes.Structure):
    _fields_ = typed(c_void_p, "nodes") + typed(c_int64, "num_roots size")


class Prices(ctypes.Structure):
    _fields_ = (
        typed(c_char_p, "target token_values")
        + typed(c_int64, "known_tokens mean_context_len max_nodes fixed")
        + typed(c_double, "node_host_s sequence_host_s tokens_per_s min_probability spare_s")
    )


class Batch(ctypes.Structure):
    _fields_ = (
        *typed(c_char_p, "pages tables starts sizes context_lens scored tokens positions masks"),
        *typed(c_int64, "num_pages num_slices"),
    )


_FOREST = POINTER(Forest)
_PRICES = POINTER(Prices)
_ARRAY = c_void_p
_CHOICES = [_ARRAY, _ARRAY, c_int64]
_FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "plant": (None, [_FOREST, _ARRAY]),
    "find_child": (c_int64, [_FOREST, c_int64, c_int64]),
    "add_hint": (c_int64, [_FOREST, c_int64, c_int64, c_double]),
    "arrange": (None, [_FOREST, _ARRAY, c_int64, _ARRAY, _ARRAY]),
    "accept": (c_int64, [_ARRAY, c_int64, _ARRAY, _ARRAY, _ARRAY, _ARRAY]),
    "learn": (None, [_ARRAY, c_int64, _ARRAY, c_int64, c_int64]),
    "expand": (None, [_FOREST, _ARRAY, c_int64, *_CHOICES, _ARRAY, c_double]),
    "expand_beam": (
        None,
        [_FOREST, _ARRAY, c_int64, _ARRAY, c_int64, c_int64, _ARRAY, _ARRAY, *_CHOICES, _ARRAY, c_double],
    ),
    "count_trials": (c_int64, [_FOREST, _ARRAY, _ARRAY, c_int64, _ARRAY, _ARRAY]),
    "verify_seconds": (c_double, [_PRICES, c_int64]),
    "select": (c_int64, [_PRICES, _FOREST, _ARRAY, c_int64, c_double, _ARRAY, POINTER(c_double)]),
    "choose_depths": (c_double, [_PRICES, _FOREST, _ARRAY, c_int64, *[_ARRAY] * 6]),
    "encode_batch": (c_int64, [POINTER(Batch), _ARRAY, _ARRAY]),
}


@functools.cache
def host() -> ctypes.PyDLL:
    """Opens the library. Its calls are short, so they keep the GIL: a thread that gave it up might wait long for it."""
    path = Path(__file__).with_name("libhost.abi3.so")
    if not path.exists():
        raise StartupError("the engine's C library was not built; install specfleet again with a C compiler at hand")
    library = ctypes.PyDLL(str(path))
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, f"specfleet_{name}")
        function.restype = result
        function.argtypes = arguments
    return library
