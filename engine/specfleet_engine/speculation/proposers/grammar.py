"""The proposer that follows a grammar: it adds the tokens that are forced, and rules out those that are forbidden."""

import numpy as np

from specfleet_api.policy import K_LIMIT
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.sizing import Sizer


class GrammarProposer:
    enabled = False

    def propose(self, sizer: Sizer) -> bool:
        added = False
        for sequence, tree in sizer.trees.items() if self.enabled and sizer.floor < 1 else ():
            if not (grammar := sequence.logits_processor and sequence.logits_processor.grammar):
                continue
            deepest = min(sequence.max_depth, K_LIMIT)
            for node, probability in enumerate(
                tree.probabilities
            ):  # it grows meanwhile, so a forced run is followed to its end
                if probability < sizer.floor or tree.depths[node] >= deepest:
                    continue
                allowed, children = grammar.allowed(tree.path(node)), tree.children[node]
                if allowed is None:  # nothing can follow it, so verifying it would gain nothing
                    tree.add(tree.parents[node], tree.tokens[node], 0)
                    continue
                for token in children:
                    if not allowed[token]:
                        tree.add(node, token, 0)
                if np.count_nonzero(allowed) == 1:
                    added |= (token := int(allowed.argmax())) not in children
                    tree.add(node, token, 1)
        return added

    def accept(self, sequence: Sequence, tokens: list[int]) -> None:
        """The grammar belongs to the sequence."""

    def forget(self, sequence: Sequence) -> None:
        """Nothing is kept."""
