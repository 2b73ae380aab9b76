"""What every draft shares, wherever its model runs: its depth, its acceptance rates and its calibration."""

from specfleet_api.policy import K_LIMIT, Mode, Policy
from specfleet_engine.kernels.forward_batch import TopK
from specfleet_engine.scheduling.draft_tree import DraftTree
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.calibration import Calibration, MovingAverage, ShiftingRate
from specfleet_engine.speculation.proposer import DraftProposer
from specfleet_engine.speculation.proposers.probe import ProbeTimer
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING, INITIAL_WEIGHTS, GrowingTree, Prediction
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
        self._growing: dict[Sequence, GrowingTree] = {}
        """The trees of this step that it has looked at."""

    def set_policy(self, policy: Policy) -> None:
        self.k = 0 if policy.mode == Mode.DISABLED else policy.k
        self._probes_in_fallback = policy.probe

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        growing = self._growing.pop(sequence, None)
        if not (growing and growing.predictions):
            return
        expanded = [node for node in growing.tree.follow(tokens) if node in growing.predictions]
        acceptance = self._acceptance(sequence)
        for level, (node, token) in enumerate(zip(expanded, tokens, strict=False)):
            self._count_trial(acceptance, growing.predictions[node], token)
            if level < K_LIMIT:
                self._stats.trials_per_position[level] += 1
        self._keep_accepted(growing, expanded[1:])

    def forget(self, sequence: Sequence) -> None:
        self._acceptances.pop(sequence, None)
        self._growing.pop(sequence, None)

    def close(self) -> None:
        """Forgets the sequences, whose ends it will not see. It keeps its calibration, in case it serves again."""
        self._acceptances.clear()
        self._growing.clear()

    def _keep_accepted(self, growing: GrowingTree, nodes: list[int]) -> None:
        """Keeps what the model has computed for these accepted draft nodes, and drops the rest of the tree."""

    def _acceptance(self, sequence: Sequence) -> MovingAverage:
        """A sequence's own acceptance rate. A new one starts from the engine's."""
        if sequence not in self._acceptances:
            self._acceptances[sequence] = MovingAverage(self._overall_acceptance, _SEQUENCE_WINDOW_TRIALS)
        return self._acceptances[sequence]

    def _growing_tree(self, sequence: Sequence, tree: DraftTree) -> GrowingTree:
        growing = self._growing.get(sequence)
        if growing is None or growing.tree is not tree:
            growing = GrowingTree(sequence, tree, self._calibration)
            self._growing[sequence] = growing
        return growing

    def _count_probe(self, acceptance: MovingAverage, predicted: list[TopK], tokens: list[int]) -> None:
        """Counts a trial for each token that a probe predicted."""
        for top_k, token in zip(predicted, tokens, strict=False):
            self._count_trial(acceptance, Prediction.of(top_k, {}), token)

    def _count_trial(self, acceptance: MovingAverage, prediction: Prediction, token: int) -> None:
        hit = prediction.tokens[0] == token
        self._stats.trials += 1
        self._stats.hits += hit
        acceptance.add(hit)
        if len(prediction.tokens) >= BRANCHING:  # a chain's single token would skew the softmax
            self._calibration.learn(prediction.features, [token == predicted for predicted in prediction.tokens])
