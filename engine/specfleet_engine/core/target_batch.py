"""Lays out the target's pass: each sequence's scheduled tokens, and behind them its draft tree."""

import numpy as np

from specfleet_engine.kernels.forward_batch import SAMPLING_FIELDS, ForwardBatch, join_tables
from specfleet_engine.scheduling.batch import Batch, BatchState
from specfleet_engine.scheduling.draft_trees import DraftTrees
from specfleet_engine.util.arrays import Ints, expand_runs, ints, total


def target_batch(batch: Batch, trees: DraftTrees) -> ForwardBatch:
    """The rows of a tree are the last scored rows of its slice. In the middle of a prompt, none may be scored.

    Its `sampling` is blank, since the pass can start without it. `target_sampling` gives it.
    """
    state = batch.state
    pages, tables = join_tables([sequence.kv.pages for sequence in state.sequences])
    observed_tokens = None
    if batch.observed_tokens:
        observed_tokens = ints(batch.observed_tokens.get(sequence, 0) for sequence in state.sequences)
        observed_tokens = observed_tokens + (trees.sizes - 1) * (observed_tokens > 0)
    tokens = trees.tokens
    positions = state.root_positions[trees.owners] + trees.depths
    masks = trees.masks
    sizes = trees.sizes
    scored = trees.sizes
    if state.prefilling:
        # The known tokens before each root go in front of its tree.
        owners, offsets = expand_runs(state.counts - 1)
        at = trees.roots[owners]
        tokens = np.insert(tokens, at, _tokens_before_roots(state))
        positions = np.insert(positions, at, (state.root_positions - state.counts + 1)[owners] + offsets)
        masks = np.insert(masks, at, 0)
        sizes = sizes + state.counts - 1
        # Prompt log probabilities need every row's logits.
        scores_all = np.array([bool(each.logprobs and each.logprobs.needs_prompt_logits) for each in state.sequences])
        scored = np.where(scores_all, sizes, trees.sizes * state.samples)
    return ForwardBatch(
        pages=pages,
        tables=tables,
        starts=state.computed,
        sizes=sizes,
        context_lens=state.slots,
        scored=scored,
        tokens=tokens,
        positions=positions,
        masks=masks,
        sampling=np.zeros((total(scored), SAMPLING_FIELDS), np.int64),
        observed_tokens=observed_tokens,
        adapters=state.adapters,
    )


def target_sampling(state: BatchState, trees: DraftTrees, scored: Ints) -> Ints:
    """How to sample each scored row. A prompt's rows are sampled like its root, to no purpose."""
    sampling = state.sampling(trees.owners, trees.depths, hash_ahead=trees.num_drafts > 0)
    if not state.prefilling:
        return sampling
    repeats = np.ones(len(sampling), np.int64)
    repeats[trees.roots] = scored - (trees.sizes - 1)
    return sampling.repeat(repeats, axis=0)


def _tokens_before_roots(state: BatchState) -> Ints:
    tokens: list[int] = []
    for index in (state.counts > 1).nonzero()[0].tolist():
        end = state.root_positions.item(index)
        tokens += state.sequences[index].tokens[end + 1 - state.counts.item(index) : end]
    return ints(tokens)
