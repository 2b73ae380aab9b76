"""What every draft shares, wherever its model runs: its depth, its acceptance rates and its calibration."""

import math
from collections import Counter

import numpy as np

from specfleet_api.policy import K_LIMIT, Mode, Policy
from specfleet_engine.kernels.forward_batch import Choices
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration, MovingAverage, ShiftingRate
from specfleet_engine.speculation.proposer import DraftProposer, Emitted
from specfleet_engine.speculation.proposers.probe import ProbeTimer
from specfleet_engine.speculation.proposers.tree_growth import INITIAL_WEIGHTS, PathTrials, TreeGrowth
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.arrays import Floats, ints
from specfleet_engine.util.stats import Stats

_SEQUENCE_WINDOW_TRIALS = 24


class BaseDraftProposer(DraftProposer):
    """Compares a draft's predictions with the target's tokens, and learns from the result.

    Each comparison is a trial, and it is a hit if the draft's first choice was right. The acceptance rate is hits over
    trials. Unlike accepted over drafted tokens, it does not fall as K grows.
    """

    def __init__(self, stats: Stats, probe_timer: ProbeTimer) -> None:
        self.k = 0
        self.probe_timer = probe_timer
        self._stats = stats
        self._probes_in_fallback = False
        self._calibration = Calibration(INITIAL_WEIGHTS)
        self._overall_acceptance = ShiftingRate(prior=0.7, window=200)
        self._acceptances: dict[Sequence, MovingAverage] = {}
        self._growth: TreeGrowth | None = None

    def set_policy(self, policy: Policy) -> None:
        self.k = 0 if policy.mode == Mode.DISABLED else policy.k
        self._probes_in_fallback = policy.probe

    def accept(self, emitted: Emitted) -> None:
        growth = self._growth
        self._growth = None
        if not (growth and growth.forest is emitted.forest):
            return
        paths = growth.count_trials(emitted.nodes, emitted.tokens)
        self._count_trials(paths)
        for root, hits, trials, slots in paths:
            sequence = growth.sequences[root]
            self._acceptance(sequence).add(hits, trials)
            self._keep_accepted(sequence, slots)
        for trials, count in Counter([path.trials for path in paths]).items():
            for level in range(min(trials, K_LIMIT)):
                self._stats.trials_per_position[level] += count

    def forget(self, sequence: Sequence) -> None:
        self._acceptances.pop(sequence, None)
        self._growth = None

    def close(self) -> None:
        """Forgets the sequences, whose ends it will not see. It keeps its calibration, in case it serves again."""
        self._acceptances.clear()
        self._growth = None

    def _keep_accepted(self, sequence: Sequence, slots: list[int]) -> None:
        """Keeps the KV of the accepted draft nodes in these slots, and drops the rest of the tree."""

    def _acceptance(self, sequence: Sequence) -> MovingAverage:
        if sequence not in self._acceptances:
            self._acceptances[sequence] = MovingAverage(self._overall_acceptance.value, _SEQUENCE_WINDOW_TRIALS)
        return self._acceptances[sequence]

    def _acceptance_rates(self, sequences: list[Sequence]) -> Floats:
        """Each sequence's own acceptance rate. The engine's is its prior."""
        prior = self._overall_acceptance.value
        known = self._acceptances
        return np.array([known[each].value_given(prior) if each in known else prior for each in sequences])

    def _growth_of(self, sizer: Sizer) -> TreeGrowth:
        if not (self._growth and self._growth.forest is sizer.forest):
            self._growth = TreeGrowth(sizer.forest, sizer.sequences, self._calibration)
        return self._growth

    def _count_probe(self, acceptance: MovingAverage | None, predicted: Choices, tokens: list[int]) -> None:
        """Counts a trial for each token that a probe predicted."""
        forest = DraftForest(ints(tokens))  # a root for each prediction, whose own token is not used
        growth = TreeGrowth(forest, [], self._calibration)
        growth.expand(forest.owners, predicted, min_probability=math.inf)
        paths = growth.count_trials(forest.owners, forest.tokens)
        self._count_trials(paths)
        if acceptance:
            acceptance.add(sum(path.hits for path in paths), len(paths))

    def _count_trials(self, paths: list[PathTrials]) -> None:
        if paths:
            _, hits, trials, _ = zip(*paths, strict=True)
            self._stats.trials += sum(trials)
            self._stats.hits += sum(hits)
            self._overall_acceptance.add(sum(hits), sum(trials))
