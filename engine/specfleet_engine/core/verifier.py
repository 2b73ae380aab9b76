"""The target model's one pass in a step."""

from functools import partial

import torch

from specfleet_engine.executor.model_runner import LogitsHook, ModelRunner
from specfleet_engine.kernels.forward_batch import GREEDY, ForwardBatch, SequenceSlice
from specfleet_engine.kv import prefix
from specfleet_engine.scheduling.evictor import Evictor
from specfleet_engine.scheduling.scheduler import Batch
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.hidden_states import HiddenStates
from specfleet_engine.speculation.tree import Path, Tree


class Verifier:
    def __init__(self, runner: ModelRunner, evictor: Evictor | None = None, states: HiddenStates | None = None) -> None:
        self.runner, self.evictor, self.states = runner, evictor, states
        self._plan: ForwardBatch = []
        self._watched: dict[Sequence, tuple[int, int]] = {}
        """For each sequence that the last plan watches: its place among the tallies, and its watched known tokens."""

    def score(self, batch: Batch, trees: list[Tree]) -> list[list[int]]:
        """The target's draw at each node of each tree. A sequence in the middle of its prompt gets none."""
        forward_batch, nodes = self.forward_batch(batch, trees), []
        edits: dict[int, LogitsHook] = {}
        for place, ((sequence, count), tree) in enumerate(zip(batch.counts.items(), trees, strict=True)):
            nodes.append(len(tree.tokens) if count == sequence.pending else 0)
            if (sequence.logits_processor or sequence.logprobs) and forward_batch[place].sampling_metadata:
                edits[place] = partial(_steer, sequence, tree, nodes[-1])
        results = zip(self.runner.run(forward_batch, edits=edits), nodes, strict=True)
        return [[choices.tokens[0] for choices in rows[len(rows) - count :]] for rows, count in results]

    def forward_batch(self, batch: Batch, trees: list[Tree]) -> ForwardBatch:
        forward_batch, self._watched = [], {}
        for (sequence, count), tree in zip(batch.counts.items(), trees, strict=True):
            forward_batch.append(_span(sequence, count, tree))
            if observed_tokens := self.evictor and self.evictor.observed_tokens(sequence, count):
                self._watched[sequence] = len(self._watched), observed_tokens
                forward_batch[-1] = forward_batch[-1]._replace(observed_tokens=observed_tokens + tree.drafts)
        self._plan = forward_batch
        return forward_batch

    def save_states(self, batch: Batch, paths: list[Path]) -> None:
        """Those of the last plan's known and accepted tokens, if a trained head reads them."""
        if self.states:
            self.states.take(zip(batch.counts, self._plan, paths, strict=True))

    def keep(self, sequence: Sequence, count: int, path: Path) -> None:
        """Moves the accepted path into place behind the known tokens, and frees the rest of the tree."""
        table, nodes = sequence.kv, path.nodes[1:]
        table.computed += count
        if self.evictor and sequence in self._watched:
            place, tokens = self._watched.pop(sequence)
            self.evictor.observe(sequence, self.runner.attention_scores[place], tokens, nodes)
        self.runner.keep(table, [table.computed + node - 1 for node in nodes])
        table.truncate(sequence.slots)
        prefix.cache_pages(table, sequence.tokens)


def _steer(sequence: Sequence, tree: Tree, nodes: int, rows: torch.Tensor) -> None:
    """The last `nodes` rows are the tree's. Any before them are the prompt's."""
    of_prompt, of_tree = rows.split([len(rows) - nodes, nodes])
    if sequence.logprobs and len(of_prompt):
        sequence.logprobs.read_prompt(sequence.kv.num_computed_tokens, of_prompt)
    if sequence.logprobs and nodes:
        sequence.logprobs.hold(of_tree)
    if sequence.logits_processor and nodes:
        paths, grammar = [tree.path(node) for node in range(nodes)], sequence.logits_processor.grammar
        sequence.logits_processor.edit(paths, of_tree)
        for node in range(1, nodes):
            if grammar and grammar.allowed(paths[node]) is None:  # its row has no mask, so the walk must stop before it
                del tree.children[tree.parents[node]][tree.tokens[node]]


def _span(sequence: Sequence, count: int, tree: Tree) -> SequenceSlice:
    table, first = sequence.kv, sequence.kv.num_computed_tokens
    end = first + count
    positions = [end - 1 + depth for depth in tree.depths]
    sampling_metadata = (
        [sequence.sampling_metadata(position) for position in positions] if count == sequence.pending else []
    )
    if sequence.logprobs and sequence.logprobs.reading:  # only a row with a draw gets logits
        sampling_metadata = [GREEDY] * (count - len(sampling_metadata)) + sampling_metadata
    tokens, positions = sequence.tokens[first:end] + tree.tokens[1:], [*range(first, end), *positions[1:]]
    return SequenceSlice(
        table.pages, table.computed, tokens, positions, table.computed + count, tree.masks(), sampling_metadata
    )
