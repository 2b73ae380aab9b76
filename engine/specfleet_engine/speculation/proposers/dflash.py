"""The proposer that runs a DFlash draft: one pass predicts every depth of a sequence's tree."""

from itertools import groupby

import numpy as np
import torch

from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.kernels.forward_batch import Choices, pack_sampling
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.sampling.logits_processor import LogitsEdit, edit_logits
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.dflash_passes import BlockCache, BlockRunner
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.hidden_states import PagedStates
from specfleet_engine.speculation.proposers.probe import PROBE_TOKENS
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING
from specfleet_engine.speculation.sizing import HOST_S_PER_SEQUENCE, Outlook, Sizer
from specfleet_engine.util.arrays import Floats, Ints, expand_runs, ints
from specfleet_engine.util.stats import Stats

_MAX_PROBE_BLOCKS = 8
"""A probe runs one block after another, and holds up the step meanwhile."""
_MAX_EDITED_ROWS = 32
"""The most nodes of one level whose logits are copied, so that their requests' logits processors can edit them."""


class DFlashProposer(DraftModelProposer):
    """Runs a block for each sequence where that is expected to pay, and grows a tree from its logits.

    The logits at a depth do not depend on the path, so all nodes of that depth share them, and the tree costs no pass.
    """

    def __init__(self, runner: BlockRunner, target_states: PagedStates, pool: PagePool, stats: Stats) -> None:
        super().__init__(runner, pool, stats)
        self.runner: BlockRunner = runner
        self.cache: BlockCache = BlockCache(runner, target_states, pool, stats)

    def chain_seconds(self, plain_pass: PassSize, depth: int) -> float:
        return self.runner.block_seconds(plain_pass.tokens, plain_pass.keys)

    def propose(self, sizer: Sizer) -> bool:
        """Drafts all levels at once. It runs at most once a step."""
        if not (self.k and sizer.has_room) or (self._growth and self._growth.forest is sizer.forest):
            return False
        self._growth_of(sizer)
        outlook = self._outlook(sizer)
        mask_tokens = self.runner.block_size - 1
        wanted = self._choose_roots(sizer, outlook).tolist()
        roots = ints([root for root in wanted if self._make_ready(sizer, sizer.sequences[root], mask_tokens)])
        if not len(roots):
            return False
        sizer.drafting_s += self._blocks_seconds(sizer, roots)
        sequences = [sizer.sequences[root] for root in roots.tolist()]
        self.cache.catch_up({sequence: len(sequence.tokens) - 1 for sequence in sequences})
        for first in range(0, len(roots), self.runner.max_blocks):
            some = roots[first : first + self.runner.max_blocks]
            self._grow(sizer, some, outlook.max_depths[some])
        return True

    def _outlook(self, sizer: Sizer) -> Outlook:
        outlook = super()._outlook(sizer)
        return outlook._replace(max_depths=np.minimum(outlook.max_depths, self.runner.max_depth))

    def _choose_roots(self, sizer: Sizer, outlook: Outlook) -> Ints:
        """The sequences that get a block: all, the best half, the best quarter and so on, whichever gains most."""
        if sizer.fixed:
            return outlook.max_depths.nonzero()[0]
        values = _expected_values(sizer, outlook)
        totals = values.sum(1)
        ranked = (-totals).argsort(kind="stable")[: np.count_nonzero(totals)]
        best: Ints = ranked[:0]
        best_gain = sizer.select().gain
        while len(ranked):
            draft_s = self._blocks_seconds(sizer, ranked)
            expected = values[ranked]
            gain = sizer.select(expected[expected > 0], draft_s).gain - sizer.tokens_per_s * draft_s
            if gain > best_gain:
                best = ranked
                best_gain = gain
            ranked = ranked[: len(ranked) // 2]
        return best

    def _blocks_seconds(self, sizer: Sizer, roots: Ints) -> float:
        keys = int(self.runner.windows.attended(sizer.state.slots[roots]).sum())
        return self.runner.block_seconds(len(roots), keys) + HOST_S_PER_SEQUENCE * len(roots)

    def _grow(self, sizer: Sizer, roots: Ints, depths: Ints) -> None:
        """Runs one pass over these sequences' blocks, and expands their nodes above `depths`, level by level."""
        sequences = [sizer.sequences[root] for root in roots.tolist()]
        places, levels = expand_runs(depths)
        sampling = sizer.state.sampling(roots[places], levels)
        is_edited = np.zeros(len(sizer.sequences), bool)
        is_edited[roots] = [sequence.logits_processor is not None for sequence in sequences]
        width = 1 if sizer.fixed else BRANCHING
        blocks = self.cache.blocks(sequences, depths, sampling)
        choices, logits = self.runner.predict(blocks, width, keep_logits=bool(is_edited.any()))

        forest = sizer.forest
        growth = self._growth_of(sizer)
        max_depths = np.zeros(len(sizer.sequences), np.int64)
        max_depths[roots] = depths
        first_rows = np.zeros_like(max_depths)
        first_rows[roots] = depths.cumsum() - depths
        for depth in range(depths.max()):
            likely = forest.probabilities >= sizer.min_probability
            nodes = (likely & (forest.depths == depth) & (max_depths[forest.owners] > depth)).nonzero()[0]
            if not len(nodes):
                return
            edited = nodes[is_edited[forest.owners[nodes]]]
            plain = nodes[~is_edited[forest.owners[nodes]]]
            rows = first_rows[forest.owners[plain]] + depth
            growth.expand(plain, Choices(choices.tokens[rows], choices.probabilities[rows]), sizer.min_probability)
            if len(edited):
                edited = edited[(-forest.probabilities[edited]).argsort(kind="stable")[:_MAX_EDITED_ROWS]]
                edited = edited[forest.owners[edited].argsort(kind="stable")]
                rows = first_rows[forest.owners[edited]] + depth
                copies = logits[rows.tolist()]
                _edit(sizer, edited, copies[:, : self.runner.vocabulary])
                growth.expand(edited, self.runner.sample(copies, sampling[rows], width), sizer.min_probability)

    def _keep_accepted(self, sequence: Sequence, slots: list[int]) -> None:
        """Keeps nothing of the block. The accepted tokens' KV comes from the target's hidden states."""
        self.cache.keep(sequence, [])

    def _reserve_probe(self, sequence: Sequence) -> int:
        if not self._catch_up_budget.allows(self.cache, sequence):
            return 0
        missing = self.cache.missing_tokens(sequence, uncached=PROBE_TOKENS + 1)
        count = min(PROBE_TOKENS, sequence.output_tokens, missing - 1)
        if count < self._min_probe_tokens(sequence, PROBE_TOKENS):
            return 0
        tokens = len(sequence.tokens) + self.runner.block_size
        return count if self.cache.reserve(sequence, tokens, headroom_pages=1, uncached=count + 1) else 0

    def _probe_sequence(self, sequence: Sequence, count: int) -> bool:
        """Replays the drafting of the last `count` tokens. Each block starts at the first miss of the one before."""
        if not self._catch_up_budget.pay(self.cache, sequence, spare=count + 1):
            return False
        last = len(sequence.tokens) - 1
        anchor = last - count
        for _ in range(_MAX_PROBE_BLOCKS):
            depth = min(self.runner.max_depth, last - anchor)
            if not depth:
                break
            self.cache.catch_up({sequence: anchor})
            sampling = pack_sampling(map(sequence.sampling_metadata, range(anchor, anchor + depth)))
            predicted, _ = self.runner.predict(self.cache.blocks([sequence], ints([depth]), sampling), BRANCHING)
            tokens = sequence.tokens[anchor + 1 : anchor + 1 + depth]
            misses = (predicted.tokens[:, 0] != tokens).nonzero()[0]
            trials = int(misses[0]) + 1 if len(misses) else depth
            tried = Choices(predicted.tokens[:trials], predicted.probabilities[:trials])
            self._count_probe(self._acceptance(sequence), tried, tokens[:trials])
            anchor += trials
        return True


def _expected_values(sizer: Sizer, outlook: Outlook) -> Floats:
    """What the first choice at each depth would add to the nodes that lookup has proposed, as [sequences, depths].

    value = net acceptance * acceptance ** (depth - 1) * (1 - coverage at that depth) * the sequence's token value
    """
    forest = sizer.forest
    levels = np.arange(outlook.max_depths.max())
    probabilities = outlook.net_acceptance[:, None] * outlook.acceptance[:, None] ** levels
    wanted = (levels < outlook.max_depths[:, None]) & (probabilities >= sizer.min_probability)
    counted = (forest.depths > 0) & (forest.depths <= len(levels)) & (forest.probabilities >= sizer.min_probability)
    coverage = np.zeros_like(probabilities)
    np.add.at(coverage, (forest.owners[counted], forest.depths[counted] - 1), forest.probabilities[counted])
    values: Floats = wanted * probabilities * (1 - coverage).clip(min=0) * sizer.token_values[:, None]
    return values


def _edit(sizer: Sizer, nodes: Ints, logits: torch.Tensor) -> None:
    """Gives each node's row the penalties and the grammar of its path. One sequence's nodes must be adjacent."""
    edits = []
    first_row = 0
    for root, group in groupby(nodes.tolist(), key=sizer.forest.owners.item):
        processor = sizer.sequences[root].logits_processor
        assert processor
        paths = list(map(sizer.forest.path_tokens, group))
        edits.append(LogitsEdit(processor, first_row, paths))
        first_row += len(paths)
    edit_logits(logits, edits)
