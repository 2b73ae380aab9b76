"""Turns runs into ratios. Only runs of the same round are compared, since they had the same prompts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.compare.results import Run

Series = Mapping[int, float]
"""A figure for each round."""


@dataclass(frozen=True)
class Spread:
    """The median and the range of a figure over `count` rounds."""

    median: float
    low: float
    high: float
    count: int

    def show(self, style: str = "{:.2f}x") -> str:
        middle, low, high = map(style.format, (self.median, self.low, self.high))
        return f"{middle} (one round)" if self.count == 1 else f"{middle} ({low} to {high})"


def series(rounds: Mapping[int, Run], figure: Callable[[Run], float]) -> Series:
    """Takes one figure from each round. A figure of 0 was not measured, and is left out."""
    values = {number: figure(run) for number, run in rounds.items()}
    return {number: value for number, value in values.items() if value}


def spread(values: Series) -> Spread | None:
    ordered = sorted(values.values())
    return Spread(median(ordered), ordered[0], ordered[-1], len(ordered)) if ordered else None


def paired(ours: Series, baseline: Series) -> Series:
    """Returns ours / baseline for each round that both have."""
    return {number: value / baseline[number] for number, value in ours.items() if number in baseline}


def toughest(ours: Series, baselines: Mapping[str, Series], lower_wins: bool = False) -> str | None:
    """The baseline that we do worst against, among those with the most rounds.

    It is chosen once for all rounds: the best of each round would turn the noise between two equals into a lead.
    """
    sign = 1 if lower_wins else -1
    ratios = {name: paired(ours, values) for name, values in baselines.items()}
    ranks = {name: (len(values), sign * median(values.values())) for name, values in ratios.items() if values}
    return max(ranks, key=ranks.__getitem__, default=None)


def close_to_best(speeds: Mapping[str, float], share: float) -> list[str]:
    """Returns the names whose speed is at least `share` of the highest."""
    return [name for name, speed in speeds.items() if speed >= share * max(speeds.values())]


def best_of_each_peer(runs: Sequence[Run], speed: Callable[[Run], float]) -> dict[str, float]:
    """Returns the name and speed of each peer's fastest setting."""
    winners = {run.peer: run for run in sorted(runs, key=speed) if run.peer}
    return {run.contender: speed(run) for run in winners.values()}


def bytes_per_s(run: Run, weight_bytes: int, token_bytes: int) -> float:
    """Returns the memory bandwidth that plain decoding achieved, for a run of one request at a time.

    Each step must read weight_bytes + context tokens * token_bytes. A build that compresses its weights reads less, and
    so may seem to exceed the machine's bandwidth.
    """
    contexts = [reply.prompt_tokens + generated for reply in run.replies for generated in range(1, reply.output_tokens)]
    seconds = sum(reply.decode_s for reply in run.replies)
    return sum(weight_bytes + context * token_bytes for context in contexts) / seconds if seconds else 0.0
