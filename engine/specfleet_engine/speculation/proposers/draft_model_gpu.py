"""The draft model on a GPU, where waiting for each level would cost more than stopping early could save."""

import numpy as np

from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES, BeamSearch
from specfleet_engine.speculation.proposers.draft_model import DraftModelProposer
from specfleet_engine.speculation.proposers.tree_growth import BRANCHING
from specfleet_engine.speculation.sizing import Sizer
from specfleet_engine.util.arrays import Ints, ints

_MAX_BEAM_SLOWDOWN = 1.1
"""A wider beam may make a draft pass take this many times as long."""


class GpuDraftProposer(DraftModelProposer):
    """Chooses each tree's depth beforehand. The GPU then runs a beam search by itself, and is read once."""

    def propose(self, sizer: Sizer) -> bool:
        """Drafts all levels at once. It runs at most once a step."""
        if not (self.k and sizer.has_room) or (self._growth and self._growth.forest is sizer.forest):
            return False
        growth = self._growth_of(sizer)
        beam = self._choose_beam_width(sizer)
        depths, drafting_s = self._choose_depths(sizer, beam)
        # Deepest first, since the back end needs each level to hold the first sequences of the level before.
        wanted = (-depths).argsort(kind="stable")[: np.count_nonzero(depths)]
        nodes = zip(wanted.tolist(), ((depths[wanted] - 1) * beam).tolist(), strict=True)
        roots = ints([root for root, count in nodes if self._make_ready(sizer, sizer.sequences[root], count)])
        if not len(roots):
            return False
        sizer.drafting_s += drafting_s
        sequences = [sizer.sequences[root] for root in roots.tolist()]
        self._catch_up(sequences, num_nodes=len(roots))
        levels = np.arange(depths[roots[0]])[:, None]
        sampling = sizer.state.sampling(roots[None].repeat(len(levels), axis=0), levels)
        search = BeamSearch((depths[roots] > levels[1:]).sum(1), sampling[1:, :, None].repeat(beam, axis=2))
        width = 1 if sizer.fixed else BRANCHING
        branches = self.runner.grow(self.cache.advance_all(sequences, sampling[0]), search, width)
        growth.expand_beam(roots, search, branches, sizer.min_probability)
        return True

    def _choose_beam_width(self, sizer: Sizer) -> int:
        """The rows that each sequence has in a level: as many as come almost free."""
        if sizer.fixed:
            return 1
        count = len(sizer.speculating)
        limit_s = _MAX_BEAM_SLOWDOWN * self.costs.seconds(PassSize(count, 0, 0))
        for beam in (BRANCHING, 2):
            rows = count * beam
            if rows <= self.runner.max_scored_rows and self.costs.seconds(PassSize(rows, 0, 0)) <= limit_s:
                return beam
        return 1

    def _choose_depths(self, sizer: Sizer, beam: int) -> tuple[Ints, float]:
        outlook = self._outlook(sizer)
        limits = np.minimum(outlook.max_depths, 1 + MAX_TREE_NODES // beam)
        if sizer.fixed:
            return limits, 0
        return sizer.choose_depths(self.costs, outlook._replace(max_depths=limits), beam)
