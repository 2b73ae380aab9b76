"""Jump-forward decoding: the proposer that drafts what a request's grammar forces."""

from typing import TYPE_CHECKING

import numpy as np

from specfleet_api.policy import K_LIMIT, Mode, Policy
from specfleet_engine.speculation.proposer import Proposer
from specfleet_engine.speculation.sizing import Sizer

if TYPE_CHECKING:  # That module needs llguidance, which an engine may do without.
    from specfleet_engine.sampling.grammar import Grammar


class GrammarProposer(Proposer):
    """Adds a token wherever the grammar allows only one, and gives probability 0 to the nodes that it forbids."""

    def __init__(self) -> None:
        self._enabled = False

    def set_policy(self, policy: Policy) -> None:
        self._enabled = policy.mode == Mode.ADAPTIVE

    def propose(self, sizer: Sizer) -> bool:
        if not (self._enabled and sizer.has_room):
            return False
        forest = sizer.forest
        grammars = {}
        for root in sizer.speculating:
            processor = sizer.sequences[root].logits_processor
            if processor and processor.grammar and processor.grammar.allowed(()) is not None:
                grammars[root] = processor.grammar
        added = False
        node = 0
        while grammars and node < len(forest):  # it grows meanwhile, so a run of forced tokens is followed to its end
            grammar = grammars.get(forest.owners.item(node))
            if grammar:
                added |= _constrain(sizer, grammar, node)
            node += 1
        return added


def _constrain(sizer: Sizer, grammar: "Grammar", node: int) -> bool:
    """Checks one node, whose parent has been checked. Returns whether it has added a child."""
    forest = sizer.forest
    if forest.probabilities[node] < sizer.min_probability:
        return False
    path = forest.path_tokens(node)
    allowed = grammar.allowed(path)
    if allowed is None:  # it is forbidden, or nothing can follow it, so verifying it would gain nothing
        forest.add(forest.parents.item(node), path[-1], 0)
        return False
    if len(path) >= min(sizer.state.max_depths[forest.owners[node]], K_LIMIT) or np.count_nonzero(allowed) != 1:
        return False
    forced = int(allowed.argmax())
    child = forest.child(node, forced)
    if child is None or forest.edge_probabilities[child] < 1:
        forest.add(node, forced, 1)
    return child is None
