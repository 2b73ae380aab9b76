"""The target model's one pass in a step."""

from specfleet_engine.kernels.plan import Span
from specfleet_engine.runner import Runner
from specfleet_engine.scheduler import Batch
from specfleet_engine.sequence import Sequence
from specfleet_engine.speculation.tree import Path, Tree


class Target:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def score(self, batch: Batch, trees: list[Tree]) -> list[list[int]]:
        """The target's draw at each node of each tree. A sequence in the middle of its prompt gets none."""
        plan = [_span(*entry, tree) for entry, tree in zip(batch.counts.items(), trees, strict=True)]
        return [[choices.tokens[0] for choices in rows] for rows in self.runner.run(plan)]

    def keep(self, sequence: Sequence, count: int, path: Path) -> None:
        """Moves the accepted path into place behind the known tokens, and frees the rest of the tree."""
        table = sequence.kv
        table.computed += count
        self.runner.keep(table, [table.computed + node - 1 for node in path.nodes[1:]])
        table.truncate(len(sequence.tokens))


def _span(sequence: Sequence, count: int, tree: Tree) -> Span:
    start = sequence.kv.computed
    trunk = start + count
    positions = [trunk - 1 + depth for depth in tree.depths]
    draws = [sequence.draw(position) for position in positions] if count == sequence.pending else []
    tokens = sequence.tokens[start:trunk] + tree.tokens[1:]
    return Span(sequence.kv.pages, start, tokens, [*range(start, trunk), *positions[1:]], trunk, tree.masks(), draws)
