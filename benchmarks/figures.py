"""How the benchmarks print what several rounds have measured."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike


def spread(values: ArrayLike, digits: int = 2, unit: str = "") -> str:
    """Formats rounds as `median (min to max)`. One NaN among them makes all three NaN."""
    low, middle, high = np.percentile(np.asarray(values), [0, 50, 100])
    return f"{middle:.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def median_interval(values: ArrayLike, digits: int = 2, unit: str = "") -> str:
    """Formats rounds as `median (low to high)`, where the bounds are the median's 95% bootstrap interval."""
    rounds = np.asarray(values)
    resampled = np.random.default_rng(0).choice(rounds, (2000, len(rounds)))
    low, high = np.percentile(np.median(resampled, axis=1), [2.5, 97.5])
    return f"{np.median(rounds):.{digits}f}{unit} ({low:.{digits}f} to {high:.{digits}f})"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *lines = (f"| {' | '.join(map(str, row))} |" for row in [header, *rows])
    return "\n".join([head, "|---" * len(header) + "|", *lines])
