"""Names and small helpers for the NumPy arrays that hold a batch's state."""

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]


def ints(values: Iterable[int]) -> Ints:
    """Converts Python integers, faster than `np.array` does."""
    return np.frombuffer(array("q", values), np.int64)


def total(values: Ints) -> int:
    """Adds them up. For up to about a hundred, that is faster than `values.sum()`."""
    return sum(values.tolist())


def expand_runs(sizes: Ints) -> tuple[Ints, Ints]:
    """For runs of these sizes laid end to end: each element's run, and its index in that run."""
    runs = np.arange(len(sizes)).repeat(sizes)
    return runs, np.arange(len(runs)) - (sizes.cumsum() - sizes)[runs]
