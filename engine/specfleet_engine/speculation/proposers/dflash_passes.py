"""DFlash's two kinds of pass: one writes the KV of known tokens, and the other runs blocks against it."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch

from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.executor.model_runner import LogitsHook
from specfleet_engine.kernels.forward_batch import Choices, ForwardBatch, SequenceSlice, join_tables
from specfleet_engine.kernels.interface import KvCache, ModelBackend
from specfleet_engine.kv.pool import PagePool
from specfleet_engine.models.dflash import DFlash
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.draft_cache import DraftCache
from specfleet_engine.speculation.proposers.head import HeadRunner
from specfleet_engine.speculation.proposers.hidden_states import PagedStates
from specfleet_engine.util.arrays import Ints, expand_runs, ints
from specfleet_engine.util.stats import Stats


class BlockRunner(HeadRunner):
    """Runs a DFlash draft. `run` takes known tokens, and `predict` takes blocks. Its cost curve is that of blocks."""

    def __init__(self, head: DFlash, kernels: ModelBackend, cache: KvCache, vocabulary: int) -> None:
        super().__init__(head, kernels, cache, vocabulary)
        self.shape = head.shape
        self.vocabulary = vocabulary
        self.block_size = min(head.shape.block_size, self.max_scored_rows)
        self.max_depth = self.block_size - head.shape.first_predicting
        self.max_blocks = self.max_scored_rows // self.block_size
        """The most blocks in one pass."""
        self._context_program = kernels.compile(head.context, cache, self.max_tokens)

    def run(
        self,
        forward_batch: ForwardBatch,
        width: int = 1,
        hook: LogitsHook | None = None,
        *,
        sampling: Callable[[], Ints] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Choices:
        """Writes the KV of known tokens, from `input_states`. With no logits, it need not wait for the device."""
        assert not (len(forward_batch.sampling) or sampling or meanwhile)
        self._load_inputs()
        self._context_program(forward_batch)
        return Choices.of([])

    def predict(self, blocks: ForwardBatch, width: int, keep_logits: bool = False) -> tuple[Choices, torch.Tensor]:
        """Runs blocks. Returns each scored row's best tokens, and logits that are valid only with `keep_logits`."""
        started = time.perf_counter()
        logits = self._forward(blocks)
        kept = logits.clone() if keep_logits and logits.is_cpu else logits
        choices = self.sample(logits, blocks.sampling, width)
        self.costs.observe(PassSize.of(blocks, self.windows), time.perf_counter() - started)
        return choices, kept

    def sample(self, logits: torch.Tensor, sampling: Ints, width: int) -> Choices:
        return self._kernels.sample(logits, sampling, self.vocabulary, width)()

    def block_seconds(self, blocks: int, keys: int) -> float:
        """The time to draft for so many sequences, which attend to so many `keys` in all."""
        passes = math.ceil(blocks / self.max_blocks)
        keys //= passes
        size = PassSize(math.ceil(blocks / passes) * self.block_size, keys, pairs=keys * self.block_size)
        return passes * self.costs.seconds(size) * (1 + self.shape.context_share)


class BlockCache(DraftCache):
    """The KV of the known tokens, which comes from the target's hidden states. The slots after it hold a block.

    The last known token has no hidden state yet. It is the block's anchor.
    """

    def __init__(self, runner: BlockRunner, target_states: PagedStates, pool: PagePool, stats: Stats) -> None:
        super().__init__(runner, pool, stats)
        self._runner: BlockRunner = runner
        self._target_states = target_states

    def missing_tokens(self, sequence: Sequence, uncached: int = 1) -> int:
        """How many known tokens have no KV, the anchor included."""
        return super().backlog(sequence, uncached)

    def backlog(self, sequence: Sequence, uncached: int = 1) -> int:
        """The work of catching up, in tokens of a block, since it is priced by their cost curve."""
        return math.ceil(self.missing_tokens(sequence, uncached) * self._runner.shape.context_share)

    def advance(self, sequence: Sequence, end: int, sampled_rows: int) -> SequenceSlice:
        first = self.tables[sequence].computed
        self._runner.input_states += self._target_states.read(sequence.kv, first, end)
        return super().advance(sequence, end, sampled_rows)

    def blocks(self, sequences: list[Sequence], depths: Ints, sampling: Ints) -> ForwardBatch:
        """The pass that predicts so many tokens after each sequence's anchor, which is its first token without KV.

        A non-causal block keeps the size that it was trained at, since every token of it affects the others.
        """
        shape = self._runner.shape
        first = shape.first_predicting
        tables = [self.tables[sequence] for sequence in sequences]
        anchors = ints(table.computed for table in tables)
        anchor_tokens = ints(sequence.tokens[table.computed] for sequence, table in zip(sequences, tables, strict=True))
        sizes = first + depths if shape.causal else np.minimum(self._runner.block_size, self._runner.max_len - anchors)
        owners, offsets = expand_runs(sizes)
        # Only a slice's last rows get logits, so the mask tokens that predict too deep take earlier slots.
        indexes = np.where(
            offsets < first, offsets, first + (offsets - first + depths[owners]) % (sizes - first)[owners]
        )
        visible = offsets + 1 if shape.causal else sizes[owners]
        return ForwardBatch(
            *join_tables([table.pages for table in tables]),
            starts=anchors,
            sizes=sizes,
            context_lens=anchors,
            scored=depths,
            tokens=np.where(indexes == 0, anchor_tokens[owners], shape.mask_token),
            positions=anchors[owners] + indexes,
            masks=~(-1 << visible),
            sampling=sampling,
        )
