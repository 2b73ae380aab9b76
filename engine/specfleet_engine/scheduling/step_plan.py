"""What a step may hold, and what has been put into it so far.

Tokens differ in cost, since each attends to all that came before it. So a step is limited by its work as well as its
tokens. One unit of work is the matrix products of one token.
"""

import math

from specfleet_engine.executor.model_runner import ModelRunner
from specfleet_engine.scheduling.sequence import Sequence

_MIN_CHUNK_TOKENS = 32
"""However long its context, a prompt with a step to itself advances this far."""
_WEIGHT_READ_DIVISOR = 16
"""Reading the weights takes about as long as the arithmetic of this fraction of a back end's best prefill chunk."""
_SCORED_TOKEN_FACTOR = 2
"""A prompt token whose log probability is asked for needs logits, a softmax and a sort as well."""


class WorkModel:
    """Prices tokens by the model's shape. It uses no timings, so the same requests always get the same steps."""

    def __init__(self, runner: ModelRunner) -> None:
        self._pair_work = runner.pair_share
        self._key_work = runner.key_share * runner.prefill_tokens / _WEIGHT_READ_DIVISOR
        self.step_work = self.chunk_work(0, runner.prefill_tokens)
        """The work of the back end's best prefill chunk, at the start of a prompt."""
        self._max_context = int((self.step_work / _MIN_CHUNK_TOKENS - 1) / self._pair_work)
        self._windows = runner.windows

    def context(self, slots: int) -> int:
        """The part of a context that counts for its price: the keys that a token attends to, in the mean layer."""
        return min(self._windows.attended(slots), self._max_context)

    def decode_work(self, context: int) -> float:
        """A lone token also pays for reading its context's KV, which a chunk's tokens share."""
        return 1 + (self._pair_work + self._key_work) * context

    def chunk_work(self, context: int, tokens: int) -> float:
        return tokens * (1 + self._pair_work * (context + tokens / 2))

    def chunk_tokens(self, context: int, work: float) -> int:
        """The inverse of `chunk_work`."""
        first_token = 1 + self._pair_work * context
        return round(2 * work / (first_token + math.sqrt(first_token**2 + 2 * self._pair_work * work)))


class StepPlan:
    """The tokens that each sequence computes in the next step. Decoding comes first, and prompts get the rest."""

    def __init__(self, work: WorkModel, max_tokens: int, max_prefill_tokens: int, max_scored_tokens: int) -> None:
        """`max_scored_tokens` bounds the prompt tokens whose log probabilities are computed."""
        self.work = work
        self.tokens: dict[Sequence, int] = {}
        self.spare_tokens = max_tokens
        self._max_prefill_tokens = max_prefill_tokens
        self._max_scored_tokens = max_scored_tokens
        self.scored_tokens = 0
        self._prefill_tokens = 0
        self._prefill_work = 0.0
        self._max_prefill_work = work.step_work
        self.is_short = False
        """Whether decoding too counts against the work that is left."""

    @property
    def work_left(self) -> float:
        """What prompts may still take, and in a short step, anything."""
        return self._prefill_work_left(share=1)

    @property
    def reads_prompt(self) -> bool:
        return not all(sequence.decoding for sequence in self.tokens)

    def shorten(self, work: float) -> None:
        """Limits all that is added from now on to this much work."""
        self._max_prefill_work = min(self._max_prefill_work, self._prefill_work + work)
        self.is_short = True

    def begin_turn(self) -> None:
        """From now on, a share is one of what is left."""
        self._max_prefill_tokens -= self._prefill_tokens
        self._max_prefill_work -= self._prefill_work
        self._prefill_tokens = 0
        self._prefill_work = 0.0

    def add_decode(self, sequence: Sequence) -> None:
        """Adds the sequence's last token."""
        if sequence.logits_processor:
            _compute_mask(sequence)
        self.tokens[sequence] = 1
        self.spare_tokens -= 1
        if self.is_short:
            self._max_prefill_work -= self.work.decode_work(self.work.context(sequence.kv.computed))

    def has_prefill_room(self, share: float) -> bool:
        """Whether prompts have taken less than this share of what they may."""
        return self._prefill_tokens_left(share) > 0 and self._prefill_work_left(share) >= 1

    def has_logits_for(self, sequence: Sequence, share: float) -> bool:
        """Whether the sequence's prompt needs no logits, or prompts have taken less than this share of theirs."""
        return not _is_scored(sequence) or self._scored_tokens_left(share) > 0

    def add_prefill(self, sequence: Sequence, share: float) -> None:
        """Adds to the sequence's chunk, until it ends the prompt or prompts have taken this share."""
        _compute_mask(sequence)
        planned = self.tokens.get(sequence, 0)
        context = self.work.context(sequence.kv.computed + planned)
        scored = _is_scored(sequence)
        factor = _SCORED_TOKEN_FACTOR if scored else 1
        affordable = max(1, self.work.chunk_tokens(context, self._prefill_work_left(share) / factor))
        count = min(sequence.pending - planned, self._prefill_tokens_left(share), affordable)
        if scored:
            count = min(count, self._scored_tokens_left(share))
            self.scored_tokens += count
        self.tokens[sequence] = planned + count
        self.spare_tokens -= count
        self._prefill_tokens += count
        self._prefill_work += factor * self.work.chunk_work(context, count)

    def discard(self, sequence: Sequence) -> None:
        """Takes out a sequence that has been preempted."""
        count = self.tokens.pop(sequence, 0)
        self.spare_tokens += count
        if not sequence.decoding:
            self._prefill_tokens -= count

    def _prefill_tokens_left(self, share: float) -> int:
        allowed = min(self._max_prefill_tokens, self.spare_tokens + self._prefill_tokens)
        return math.ceil(share * allowed) - self._prefill_tokens

    def _scored_tokens_left(self, share: float) -> int:
        return math.ceil(share * self._max_scored_tokens) - self.scored_tokens

    def _prefill_work_left(self, share: float) -> float:
        return share * self._max_prefill_work - self._prefill_work


def _is_scored(sequence: Sequence) -> bool:
    return bool(sequence.logprobs and sequence.logprobs.needs_prompt_logits)


def _compute_mask(sequence: Sequence) -> None:
    """A grammar mask's cost cannot be foreseen, so it is paid before the caller's next sequence is considered."""
    if sequence.grammar:
        sequence.grammar.allowed(())
