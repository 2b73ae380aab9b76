"""Verification: the target model's one forward pass in a step."""

from functools import partial

import torch

from specfleet_engine.executor.model_runner import LogitsHook, ModelRunner
from specfleet_engine.kernels.forward_batch import GREEDY, SequenceSlice
from specfleet_engine.sampling.top_tokens import TOP_TOKENS
from specfleet_engine.scheduling.batch import Batch, DraftTrees, VerifyResult
from specfleet_engine.scheduling.draft_tree import DraftTree
from specfleet_engine.scheduling.sequence import Sequence
from specfleet_engine.speculation.proposers.hidden_states import HiddenStates


class NonFiniteLogits(FloatingPointError):
    """The target gave NaN or infinity for these sequences. The pass itself ran to its end, and nothing is committed."""

    def __init__(self, sequences: list[Sequence]) -> None:
        super().__init__("the model's logits are NaN or infinite; if it runs in float16, try bfloat16 or float32")
        self.sequences = sequences


class Verifier:
    """Runs the target over the scheduled tokens and the draft trees, and finds the path that it accepts in each."""

    def __init__(self, runner: ModelRunner, hidden_states: HiddenStates | None, *, cheap_top_k: bool) -> None:
        self.runner = runner
        self.hidden_states = hidden_states
        """Where the target's hidden states are saved, if the draft is a trained head that reads them."""
        self.cheap_top_k = cheap_top_k
        """Whether a sequence may have `top_tokens`. See `Kernels`."""

    def verify(self, batch: Batch, trees: DraftTrees) -> VerifyResult:
        forward_batch = []
        hooks: dict[int, LogitsHook] = {}
        sampled_nodes = []
        width = 1
        for index, (sequence, count) in enumerate(batch.scheduled_tokens.items()):
            tree = trees[sequence]
            seq_slice = _slice(sequence, count, tree, batch.observed_tokens.get(sequence, 0))
            forward_batch.append(seq_slice)
            num_nodes = len(tree.tokens) if count == sequence.pending else 0  # none in the middle of a prompt
            sampled_nodes.append(num_nodes)
            if (sequence.logits_processor or sequence.logprobs) and seq_slice.sampling_metadata:
                hooks[index] = partial(_process_logits, sequence, tree, num_nodes)
            if sequence.top_tokens:
                width = TOP_TOKENS

        results = self.runner.run(forward_batch, width, hooks)

        paths = {}
        broken = []
        for sequence, rows, num_nodes in zip(batch.scheduled_tokens, results, sampled_nodes, strict=True):
            node_rows = rows[len(rows) - num_nodes :]
            sampled = [top_k.tokens[0] for top_k in node_rows]
            paths[sequence] = trees[sequence].accept(sampled, _blocked_by_grammar(sequence, trees[sequence]))
            if sequence.top_tokens:
                sequence.top_tokens.record(sequence.output_tokens, [node_rows[node] for node in paths[sequence].nodes])
            if not all(top_k.probabilities[0] for top_k in rows):
                broken.append(sequence)
        if broken:
            raise NonFiniteLogits(broken)
        if self.hidden_states:
            self.hidden_states.save(zip(paths, forward_batch, paths.values(), strict=True))
        scores = self.runner.attention_scores if batch.observed_tokens else []
        return VerifyResult(trees, paths, dict(zip(batch.observed_tokens, scores, strict=True)))


def _slice(sequence: Sequence, count: int, tree: DraftTree, observed_tokens: int) -> SequenceSlice:
    """A sequence's part of the pass: its next `count` known tokens, then its draft nodes."""
    table = sequence.kv
    first = table.num_computed_tokens
    end = first + count
    node_positions = [end - 1 + depth for depth in tree.depths]
    sampling = []
    if count == sequence.pending:
        sampling = [sequence.sampling_metadata(position) for position in node_positions]
    if sequence.logprobs and sequence.logprobs.needs_prompt_logits:
        # Prompt log probabilities need every row's logits, and only a sampled row gets any.
        sampling = [GREEDY] * (count - len(sampling)) + sampling
    return SequenceSlice(
        pages=table.pages,
        start=table.computed,
        tokens=sequence.tokens[first:end] + tree.tokens[1:],
        positions=[*range(first, end), *node_positions[1:]],
        context_len=table.computed + count,
        masks=tree.attention_masks(),
        sampling_metadata=sampling,
        observed_tokens=observed_tokens + tree.num_drafts if observed_tokens else 0,
    )


def _process_logits(sequence: Sequence, tree: DraftTree, num_nodes: int, logits: torch.Tensor) -> None:
    """Records log probabilities, then applies the request's logits processor.

    `logits` is [prompt rows + num_nodes, vocabulary].
    """
    prompt_logits, tree_logits = logits.split([len(logits) - num_nodes, num_nodes])
    if sequence.logprobs and len(prompt_logits):
        sequence.logprobs.read_prompt(sequence.kv.num_computed_tokens, prompt_logits)
    if sequence.logprobs and num_nodes:
        sequence.logprobs.hold_logits(tree_logits)
    if sequence.logits_processor and num_nodes:
        sequence.logits_processor.edit([tree.path_tokens(node) for node in range(num_nodes)], tree_logits)


def _blocked_by_grammar(sequence: Sequence, tree: DraftTree) -> tuple[int, ...]:
    """The draft nodes after which the grammar gives no mask. What was sampled there is unconstrained."""
    grammar = sequence.grammar
    if not grammar:
        return ()
    return tuple(node for node in range(1, len(tree.tokens)) if grammar.allowed(tree.path_tokens(node)) is None)
