"""Decides what to run next. It skips what the results already hold, so a second call resumes the first.

Memory holds two servers and a start takes a minute, so the order starts each setting once where it can.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from benchmarks.vllm_runtime.results import (
    MIN_RATIOS,
    Cell,
    Pair,
    PhasePair,
    PhaseRun,
    Results,
    Run,
    Screening,
    mean_over_requests,
)
from benchmarks.vllm_runtime.settings import PLAIN, Draft, Setting, table_of
from benchmarks.vllm_runtime.traffic import Phase


class Driver(Protocol):
    """What a campaign needs of the servers. `Rig` has the real ones."""

    def keep_only(self, *settings: Setting) -> None: ...
    def warm_up(self, setting: Setting, cell: Cell) -> None: ...
    def measure(self, setting: Setting, cell: Cell, round_: int) -> Run: ...
    def play(self, setting: Setting, phases: Sequence[Phase], index: int) -> PhaseRun: ...


@dataclass(frozen=True)
class Plan:
    cells: Sequence[Cell]
    phases: Sequence[Phase]
    """Empty if the trace is not played."""
    ks: Sequence[int]
    """The fixed Ks, in rising order."""
    pairs: int = 3
    """The fewest pairs against a baseline, and the plays of the trace for a setting that is not far behind."""
    most_pairs: int = 7
    """Pairs are added up to this number while they fall on both sides of the minimum ratio."""
    keep: float = 0.85
    """A setting under this share of another's speed, in the screening or its first play, is far behind it."""

    @property
    def trace_loads(self) -> list[int]:
        return sorted({phase.clients for phase in self.phases})


@dataclass
class Campaign:
    plan: Plan
    rig: Driver
    results: Results
    save: Callable[[], None]

    def run(self) -> None:
        # Plain vLLM lives through the first two, and into the third.
        self._without_draft()
        self._random_draft()
        self._good_draft()

    def _without_draft(self) -> None:
        for cell in self._cells(Draft.NONE):
            self._pair(cell, PLAIN)

    def _random_draft(self) -> None:
        cells = self._cells(Draft.RANDOM)
        for stock in self._stock(Draft.RANDOM):
            for cell in cells:
                self._screen(cell, stock, beside=PLAIN)
        self._pair_with_contenders(cells)

    def _good_draft(self) -> None:
        """Keeps our server, while the stock ones take turns beside it."""
        ours = Setting(Draft.GOOD, ours=True)
        cells = self._cells(Draft.GOOD)
        fixed = self._stock(Draft.GOOD)
        if not self.plan.phases:
            fixed = self._k_of_one_last(fixed)
        for place, stock in enumerate(fixed):
            self._play_trace(stock, rivals=fixed[:place])
            for cell in cells:
                self._screen(cell, stock, beside=ours)
            for cell in cells:
                self._screen(cell, ours, beside=stock)
                speeds = self.results.screened(cell)
                if speeds.get(stock.name, 0) >= self.plan.keep * max(speeds.values()):
                    self._pair(cell, stock)
        self._pair_with_contenders(cells)
        if self.plan.phases:
            table = table_of(self._best_ks(fixed))
            if table.table != self.results.table:
                self.results.plays.pop(table.name, None)
                self.results.table = table.table
            self._play_trace(table, rivals=fixed)

    def _pair_with_contenders(self, cells: Sequence[Cell]) -> None:
        """Pairs with each cell's fastest stock setting, however far ahead we are, and with any other that may win."""
        for stock in self._stock(cells[0].draft) if cells else ():
            for cell in cells:
                speeds = self.results.screened(cell)
                best_stock = max(self.results.screened_stock(cell).values())
                if speeds.get(stock.name, 0) >= min(best_stock, self.plan.keep * max(speeds.values())):
                    self._pair(cell, stock)

    def _screen(self, cell: Cell, setting: Setting, *, beside: Setting) -> None:
        if setting.name in self.results.screened(cell) or self._past_the_peak(cell, setting.k):
            return
        self.rig.keep_only(setting, beside)
        self.results.screenings.append(Screening(cell, setting.name, self.rig.measure(setting, cell, 0)))
        self.save()

    def _past_the_peak(self, cell: Cell, k: int) -> bool:
        """Whether a smaller K was already far behind one that is smaller still, so that this one would be further.

        A good draft has its peak at a K that one noisy run cannot tell, so all its Ks are screened.
        """
        if cell.draft != Draft.RANDOM:
            return False
        speeds = self.results.screened(cell)
        best = 0.0
        for stock in self._stock(cell.draft):
            if stock.k < k and stock.name in speeds:
                if speeds[stock.name] < self.plan.keep * best:
                    return True
                best = max(best, speeds[stock.name])
        return False

    def _pair(self, cell: Cell, stock: Setting) -> None:
        ours = Setting(cell.draft, ours=True)
        while self._needs_pair(cell, stock):
            round_ = 1 + len(self.results.paired(cell, stock.name))
            self.rig.keep_only(ours, stock)
            order = (ours, stock) if round_ % 2 else (stock, ours)
            for setting in order:
                self.rig.warm_up(setting, cell)
            runs = {setting: self.rig.measure(setting, cell, round_) for setting in order}
            self.results.pairs.append(Pair(cell, stock.name, ours=runs[ours], theirs=runs[stock]))
            self.save()

    def _needs_pair(self, cell: Cell, stock: Setting) -> bool:
        ratios = [pair.ratio for pair in self.results.paired(cell, stock.name)]
        if len(ratios) < self.plan.pairs:
            return True
        return len(ratios) < self.plan.most_pairs and min(ratios) < MIN_RATIOS[cell.draft] <= max(ratios)

    def _play_trace(self, stock: Setting, *, rivals: Sequence[Setting]) -> None:
        """Plays the trace on a stock setting and on ours. The first to go alternates by phase, and by play."""
        ours = Setting(Draft.GOOD, ours=True)
        while self._needs_play(stock, rivals):
            self.rig.keep_only(ours, stock)
            for load in self.plan.trace_loads:
                for setting in (ours, stock):
                    self.rig.warm_up(setting, Cell(Draft.GOOD, load))
            played = len(self.results.plays.get(stock.name, []))
            pairs = []
            for index in range(len(self.plan.phases)):
                order = (stock, ours) if (played + index) % 2 else (ours, stock)
                runs = {setting: self.rig.play(setting, self.plan.phases, index) for setting in order}
                pairs.append(PhasePair(ours=runs[ours], theirs=runs[stock]))
            self.results.plays.setdefault(stock.name, []).append(pairs)
            self.save()

    def _needs_play(self, stock: Setting, rivals: Sequence[Setting]) -> bool:
        """Whether a play is due. A setting stops after its first if that was far behind the best of its rivals."""
        played = len(self.results.plays.get(stock.name, []))
        if not self.plan.phases or played >= self.plan.pairs:
            return False
        if played != 1:
            return True
        names = [setting.name for setting in (stock, *rivals)]
        traces = self.results.traces(names)
        best_s = min(mean_over_requests(traces[name]) for name in names)
        return best_s >= self.plan.keep * mean_over_requests(traces[stock.name])

    def _best_ks(self, fixed: Sequence[Setting]) -> dict[int, int]:
        """Returns the K with the lowest mean time per token over the trace's phases at each load."""
        # The table's own plays stay out of the scale, or they could change the table when a run resumes.
        traces = self.results.traces([stock.name for stock in fixed])
        best_ks = {}
        for load in self.plan.trace_loads:
            indices = [index for index, phase in enumerate(self.plan.phases) if phase.clients == load]
            times_s = {stock.k: mean_over_requests(traces[stock.name][index] for index in indices) for stock in fixed}
            best_ks[load] = min(times_s, key=times_s.__getitem__)
        return best_ks

    def _cells(self, draft: Draft) -> list[Cell]:
        return [cell for cell in self.plan.cells if cell.draft == draft]

    def _stock(self, draft: Draft) -> list[Setting]:
        return [PLAIN, *(Setting(draft, k) for k in self.plan.ks)]

    @staticmethod
    def _k_of_one_last(stock: Sequence[Setting]) -> list[Setting]:
        """Moves K = 1 to the end. It is seldom the fastest, and the pairs that it would earn early take minutes."""
        return sorted(stock, key=lambda setting: setting.k == 1)
