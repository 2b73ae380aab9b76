"""The raw figures, which are saved after every run, and the arithmetic on them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from pydantic import BaseModel

from benchmarks.vllm_runtime.settings import OURS, Draft

FILE = "results.json"
BARS = {Draft.GOOD: 0.93, Draft.RANDOM: 0.93, Draft.NONE: 0.97}
"""The share of the best stock setting's throughput that ours must reach."""
TRACE_BAR = 0.85
"""The share of any stock setting's time per token that ours may take."""


@dataclass(frozen=True)
class Cell:
    """A draft and a number of requests at once."""

    draft: Draft
    load: int


@dataclass(frozen=True)
class Run:
    tokens: int
    seconds: float
    other_cores: float = 0.0
    """The mean number of cores that the machine's other processes used meanwhile."""

    @property
    def tokens_per_s(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Screening:
    """A setting's first run in a cell. All have the same prompts, and none counts towards a ratio."""

    cell: Cell
    setting: str
    run: Run


@dataclass(frozen=True)
class Pair:
    """Our run and a stock setting's, one straight after the other, with the same prompts."""

    cell: Cell
    baseline: str
    ours: Run
    theirs: Run

    @property
    def ratio(self) -> float:
        return self.ours.tokens_per_s / self.theirs.tokens_per_s


@dataclass(frozen=True)
class PhaseRun:
    """One setting's requests in one phase of the trace."""

    tpots_s: list[float]
    texts: list[str]
    mean_k: float | None
    tokens_per_step: float | None
    other_cores: float = 0.0


@dataclass(frozen=True)
class PhasePair:
    """Our run of a phase and a stock setting's, one straight after the other."""

    ours: PhaseRun
    theirs: PhaseRun


class Results(BaseModel):
    workload: dict[str, Any]
    """The options that must stay the same for runs to be compared."""
    setup: dict[str, str] = {}
    pool: dict[str, list[str]] = {}
    screenings: list[Screening] = []
    pairs: list[Pair] = []
    trace: list[str] = []
    """The phases, as they are typed."""
    trace_pairs: dict[str, list[PhasePair]] = {}
    """By stock setting."""
    table: tuple[tuple[int, int, int], ...] = ()

    def screened(self, cell: Cell) -> dict[str, float]:
        """Returns the tokens a second of each setting in the cell's screening."""
        return {each.setting: each.run.tokens_per_s for each in self.screenings if each.cell == cell}

    def screened_stock(self, cell: Cell) -> dict[str, float]:
        return {name: speed for name, speed in self.screened(cell).items() if name != OURS}

    def paired(self, cell: Cell, baseline: str) -> list[Pair]:
        return [pair for pair in self.pairs if pair.cell == cell and pair.baseline == baseline]

    def ratios(self, cell: Cell) -> dict[str, list[float]]:
        """Returns our throughput over each baseline's, pair by pair."""
        baselines = dict.fromkeys(pair.baseline for pair in self.pairs if pair.cell == cell)
        return {baseline: [pair.ratio for pair in self.paired(cell, baseline)] for baseline in baselines}

    def toughest(self, cell: Cell) -> str | None:
        """Returns the baseline against which our median is the lowest."""
        ratios = self.ratios(cell)
        return min(ratios, key=lambda baseline: median(ratios[baseline]), default=None)

    def other_cores(self) -> Iterator[float]:
        yield from (run.other_cores for pair in self.pairs for run in (pair.ours, pair.theirs))
        phase_pairs = (pair for pairs in self.trace_pairs.values() for pair in pairs)
        yield from (run.other_cores for pair in phase_pairs for run in (pair.ours, pair.theirs))

    @property
    def traces(self) -> dict[str, list[PhaseRun]]:
        """Every setting's trace on one scale, since the machine's speed drifts between pairs.

        Ours is the median of our runs of each phase. A stock setting's keeps its ratio to our run beside it.
        """
        if not self.trace_pairs:
            return {}
        by_phase = zip(*self.trace_pairs.values(), strict=True)
        ours = [sorted((pair.ours for pair in pairs), key=_mean_s)[(len(pairs) - 1) // 2] for pairs in by_phase]
        traces = {OURS: ours}
        for name, pairs in self.trace_pairs.items():
            scales = [_mean_s(run) / _mean_s(pair.ours) for run, pair in zip(ours, pairs, strict=True)]
            traces[name] = [_scaled(pair.theirs, scale) for pair, scale in zip(pairs, scales, strict=True)]
        return traces

    def forget(self, cells: Iterable[Cell], *, trace: bool, stock_too: bool) -> None:
        """Drops our runs in these cells and in the trace. A pair goes whole, since its halves belong together."""
        cells = set(cells)
        self.pairs = [pair for pair in self.pairs if pair.cell not in cells]
        self.screenings = [
            each for each in self.screenings if each.cell not in cells or not (stock_too or each.setting == OURS)
        ]
        if trace:
            self.trace_pairs = {}

    def save(self, folder: Path) -> None:
        """Replaces the file atomically, so that an interrupted benchmark leaves a whole one."""
        partial = (folder / FILE).with_suffix(".partial")
        partial.write_text(self.model_dump_json(indent=1))
        partial.replace(folder / FILE)


def _mean_s(run: PhaseRun) -> float:
    return fmean(run.tpots_s)


def _scaled(run: PhaseRun, scale: float) -> PhaseRun:
    return replace(run, tpots_s=[scale * tpot_s for tpot_s in run.tpots_s])


def mean_over_requests(phases: Iterable[PhaseRun]) -> float:
    """Returns the mean time per output token with each request counted once, so that a large phase weighs more."""
    return fmean(tpot_s for phase in phases for tpot_s in phase.tpots_s)


def mean_over_phases(phases: Iterable[PhaseRun]) -> float:
    """Returns the mean time per output token with each phase counted once."""
    return fmean(fmean(phase.tpots_s) for phase in phases)


def best_in_each_phase(traces: Iterable[list[PhaseRun]]) -> list[PhaseRun]:
    """Returns the trace of one who knew each phase's best setting, and could switch to it at no cost."""
    return [min(phase, key=_mean_s) for phase in zip(*traces, strict=True)]
