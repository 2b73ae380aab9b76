"""Verification: the target model's one forward pass in a step."""

from functools import partial

import numpy as np
import torch

from specfleet_api.generation import Logprob
from specfleet_engine.core.overlap import Overlap
from specfleet_engine.core.target_batch import target_batch, target_sampling
from specfleet_engine.executor.model_runner import LogitsHook, ModelRunner
from specfleet_engine.kernels.forward_batch import Choices, ForwardBatch
from specfleet_engine.sampling.logits_processor import LogitsEdit, edit_logits
from specfleet_engine.sampling.logprobs import HeldLogits, LogprobRows
from specfleet_engine.sampling.top_tokens import TOP_TOKENS
from specfleet_engine.scheduling.batch import Batch, BatchState, VerifyResult
from specfleet_engine.scheduling.draft_trees import AcceptedPaths, DraftTrees
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.hidden_states import HiddenStates


class NonFiniteLogits(FloatingPointError):
    """The target gave NaN or infinity for these sequences. The pass itself ran to its end, and nothing is committed."""

    def __init__(self, sequences: list[Sequence]) -> None:
        super().__init__("the model's logits are NaN or infinite; if it runs in float16, try bfloat16 or float32")
        self.sequences = sequences


class Verifier:
    """Runs the target over the scheduled tokens and the draft trees, and finds the path that it accepts in each."""

    def __init__(
        self, runner: ModelRunner, hidden_states: HiddenStates | None, overlap: Overlap, *, cheap_top_k: bool
    ) -> None:
        self.runner = runner
        self.hidden_states = hidden_states
        """Where the target's hidden states are saved, if the draft is a trained head that reads them."""
        self.cheap_top_k = cheap_top_k
        """Whether a sequence may have `top_tokens`. See `Kernels`."""
        self._overlap = overlap

    def verify(self, batch: Batch, trees: DraftTrees) -> VerifyResult:
        state = batch.state
        forward_batch = target_batch(batch, trees)
        extras = _LogitsExtras(state, trees, forward_batch)
        sampling = partial(target_sampling, state, trees, forward_batch.scored)
        choices = self.runner.run(
            forward_batch, extras.width, extras.hook, sampling=sampling, meanwhile=self._overlap.run
        )

        finite = choices.probabilities[:, 0] > 0
        if not finite.all():
            owners = forward_batch.owners[forward_batch.scored_rows()[~finite]]
            raise NonFiniteLogits([state.sequences[owner] for owner in np.unique(owners)])
        sampled = choices.tokens[:, 0]
        if state.prefilling:  # a root in the middle of a prompt has no sample, and any value will do
            sampled = np.append(sampled, 0)[extras.root_rows[trees.owners] + trees.offsets]
        paths = trees.accept(sampled, extras.usable)

        scores = self.runner.attention_scores if batch.observed_tokens else []
        logprobs = extras.record(choices, paths)
        result = VerifyResult(trees, paths, logprobs, dict(zip(batch.observed_tokens, scores, strict=True)))
        if self.hidden_states:
            self.hidden_states.save(state.sequences, forward_batch, result)
        return result


class _LogitsExtras:
    """The work on one pass's logits that only some requests ask for: edits, log probabilities and runners-up."""

    def __init__(self, state: BatchState, trees: DraftTrees, forward_batch: ForwardBatch) -> None:
        self._state = state
        self._trees = trees
        self._scored = forward_batch.scored
        self.root_rows = forward_batch.scored.cumsum() - trees.sizes
        """Where each sequence's tree begins among the logits."""
        self.usable = state.samples[trees.owners]
        """For each row of the trees, whether what is sampled there may be emitted."""
        self._asking = {
            index: sequence
            for index, sequence in enumerate(state.sequences)
            if sequence.logits_processor or sequence.logprobs or sequence.top_tokens
        }
        self.width = TOP_TOKENS if any(sequence.top_tokens for sequence in self._asking.values()) else 1
        self._held: HeldLogits | None = None

    @property
    def hook(self) -> LogitsHook | None:
        """As an attribute, the bound method would keep the held logits in a reference cycle."""
        return self._process if self._asking else None

    def _process(self, logits: torch.Tensor) -> None:
        """Scores the prompts that ask for it, holds the logits of the others, and then applies the edits."""
        edits = []
        held = []
        edits_held = False
        for index, sequence in self._asking.items():
            root_row = self.root_rows.item(index)
            size = self._trees.sizes.item(index) if self._state.samples[index] else 0
            end_row = root_row + self._trees.sizes.item(index)
            if sequence.logprobs and self._scored[index] > size:
                prompt_logits = logits[end_row - self._scored.item(index) : end_row - size]
                sequence.logprobs.read_prompt(sequence.kv.num_computed_tokens, prompt_logits)
            if sequence.logprobs and size:
                held.append(LogprobRows(sequence.logprobs, root_row, size))
                edits_held |= sequence.logits_processor is not None
            if sequence.logits_processor and size:
                edits.append(LogitsEdit(sequence.logits_processor, root_row, self._trees.paths_to_rows(index)))
            if sequence.grammar and size > 1:
                # Where the grammar gives no mask, what is sampled is unconstrained.
                for row, path in enumerate(edits[-1].paths[1:], self._trees.roots.item(index) + 1):
                    self.usable[row] = sequence.grammar.allowed(path) is not None
        self._held = HeldLogits(logits, held, copy=edits_held or logits.is_cpu) if held else None
        edit_logits(logits, edits)

    def record(self, choices: Choices, paths: AcceptedPaths) -> dict[Sequence, tuple[Logprob, ...]]:
        """Keeps the runners-up along the accepted paths, and returns the paths' log probabilities."""
        if not (self._held or self.width > 1):
            return {}
        all_nodes = self._trees.offsets[paths.rows].tolist()
        all_tokens = paths.tokens.tolist()
        bounds = [0, *paths.lengths.cumsum().tolist()]
        scored = {}
        for index, sequence in self._asking.items():
            path = slice(bounds[index], bounds[index + 1])
            if sequence.logprobs and all_nodes[path]:
                scored[sequence] = (all_nodes[path], all_tokens[path])
            if sequence.top_tokens:
                rows = [self.root_rows.item(index) + node for node in all_nodes[path]]
                top = Choices(choices.tokens[rows], choices.probabilities[rows])
                sequence.top_tokens.record(sequence.output_tokens, top.rows())
        return dict(zip(scored, self._held.score(list(scored.values())), strict=True)) if self._held else {}
