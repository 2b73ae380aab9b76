"""Estimates what is left to do, by rehearsing the campaign on a model of two Ice Lake cores and the default models."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.vllm_runtime.campaign import Campaign, Plan
from benchmarks.vllm_runtime.results import Cell, PhaseRun, Results, Run
from benchmarks.vllm_runtime.settings import Draft, Setting
from benchmarks.vllm_runtime.traffic import Phase, round_shape

_START_S = 50
"""A server's start and its warm-up."""
_ACCEPTANCE = {"code": 0.8, "chat": 0.7, "translation": 0.4, Draft.GOOD: 0.75, Draft.RANDOM: 0.0, Draft.NONE: 0.0}
_UNTIMED_STEPS = 2.5
"""The steps that open a window and close it."""


@dataclass
class Rehearsal:
    """Stands in for the rig, and adds up the time that it would take."""

    tokens: int
    seconds: float = 0.0
    starts: list[Setting] = field(default_factory=list)
    live: dict[Setting, set[int]] = field(default_factory=dict)
    """The loads that each live server has met."""

    def keep_only(self, *settings: Setting) -> None:
        self.live = {setting: loads for setting, loads in self.live.items() if setting in settings}

    def measure(self, setting: Setting, cell: Cell, round_: int) -> Run:
        self._start(setting).add(cell.load)
        batches, tokens_each = round_shape(cell, self.tokens)
        step_s, token_s = _speed(setting, cell.load, _ACCEPTANCE[cell.draft])
        self.seconds += batches * (tokens_each * token_s + _UNTIMED_STEPS * step_s)
        return Run(tokens_each * cell.load, tokens_each * token_s)

    def warm_up(self, setting: Setting, cell: Cell) -> None:
        if cell.load not in self._start(setting):
            self.measure(setting, cell, 0)

    def play(self, setting: Setting, phases: Sequence[Phase], index: int) -> PhaseRun:
        self._start(setting)
        phase = phases[index]
        step_s, token_s = _speed(setting, phase.clients, _ACCEPTANCE[phase.group])
        self.seconds += phase.requests / phase.clients * (step_s + self.tokens * token_s)
        return PhaseRun([token_s] * phase.requests, texts=[], mean_k=None, tokens_per_step=None)

    def _start(self, setting: Setting) -> set[int]:
        if setting not in self.live:
            self.starts.append(setting)
            self.seconds += _START_S
        return self.live.setdefault(setting, set())


def rehearse(plan: Plan, results: Results, tokens: int) -> Rehearsal:
    rehearsal = Rehearsal(tokens)
    Campaign(plan, rehearsal, results.model_copy(deep=True), save=lambda: None).run()
    return rehearsal


def _speed(setting: Setting, load: int, acceptance: float) -> tuple[float, float]:
    """Returns the seconds of a step, and of one request's token."""

    def at(k: int) -> tuple[float, float]:
        step_s = 0.35 + 0.014 * load * (k + 1) + k * (0.04 + 0.002 * load)
        return step_s, step_s / sum(acceptance**depth for depth in range(k + 1))

    if setting.ours:
        return min(map(at, range(9)), key=lambda speed: speed[1])
    return at(next((k for fewest, _, k in reversed(setting.table) if fewest <= load), setting.k))
