"""The protocols that sources of draft tokens implement."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from specfleet_api.policy import Policy
from specfleet_engine.executor.cost_model import CostCurve, PassSize
from specfleet_engine.scheduling.compaction import KvBudget
from specfleet_engine.scheduling.draft_forest import DraftForest
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.arrays import Ints


class Emitted(NamedTuple):
    """The tokens that a step has added to its sequences, path after path."""

    forest: DraftForest
    nodes: Ints
    """The node after which each token was sampled."""
    tokens: Ints


class Proposer(Protocol):
    """A source of draft tokens. It may be wrong in any way without changing the output.

    A subclass must implement `propose`. The other methods do nothing unless they are overridden.
    """

    def propose(self, sizer: Sizer) -> bool:
        """Adds nodes to `sizer.forest`, and says whether it did. Proposers take turns until none adds any."""
        raise NotImplementedError

    def accept(self, emitted: Emitted) -> None:
        """Learns from the tokens that the target emitted in a step in which it had a turn. The sequences hold them."""
        return

    def forget(self, sequence: Sequence) -> None:
        """Drops whatever it keeps for a sequence."""
        return

    def set_policy(self, policy: Policy) -> None:
        """Follows a change of mode or K."""
        return


class DraftProposer(Proposer, Protocol):
    """The proposer that runs the deployment's draft: a model, a trained head or a pool of workers.

    An engine has at most one. K bounds its depth, and the operator watches its acceptance rate.
    """

    k: int
    """The deepest that it may draft. It is 0 in fallback."""

    @property
    def costs(self) -> CostCurve | None:
        """The time of one draft pass, or None while it cannot draft."""

    def chain_seconds(self, plain_pass: PassSize, depth: int) -> float:
        """The time to draft `depth` tokens for each sequence of a pass of plain decoding. It must have `costs`."""
        assert self.costs
        return depth * self.costs.seconds(plain_pass)

    def probe(self, sizer: Sizer, drafted: bool) -> None:
        """Keeps its acceptance rate measured while it is unused. `drafted` says whether it added nodes this step."""

    def begin_step(self, scheduled: Collection[Sequence]) -> list[Sequence]:
        """Prepares for a step. Returns the sequences that should skip its pass, to be drafted for meanwhile."""
        return []

    def limit_prefill(self, target_work: float) -> None:
        """In this step, it reads prompts for no longer than the target takes for so much work."""
        return

    def end_step(self, step_s: float) -> None:
        """Learns how long the step took."""
        return

    def set_kv_budget(self, kv_budget: KvBudget | None) -> None:
        """Limits the KV that it holds for each sequence."""
        return

    def close(self) -> None:
        """Gives back its pages of the pool, since another draft takes its place."""
        return
