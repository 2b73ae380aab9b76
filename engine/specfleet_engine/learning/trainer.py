"""The training loop: its schedule, its steps, and the state from which it resumes."""

import random
from collections.abc import Sequence

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.learning.batches import packs
from specfleet_engine.learning.examples import Example, reply_tokens
from specfleet_engine.learning.loss import Loss, distillation_loss
from specfleet_engine.learning.model import LOGIT_ROWS, Draft, Tensors

_EPOCHS = 2
_LEAST_STEPS = 48
_MOST_EPOCHS = 8
_STEP_TOKENS = 384
"""The reply tokens of one step."""
_RELATIVE_RATE = 1.5
_WARM_UP_SHARE = 0.05
_TOKENS_PER_EMBEDDING = 3
"""With fewer reply tokens than this for each row, the embeddings and the LM head stay as they are."""
_MOMENTS = ("exp_avg", "exp_avg_sq")


def epochs_for(examples: Sequence[Example]) -> int:
    """A small dataset gets more epochs, since a few steps would move the draft too little."""
    return min(_MOST_EPOCHS, max(_EPOCHS, round(_LEAST_STEPS * _STEP_TOKENS / reply_tokens(examples))))


class Trainer:
    """Tunes a draft in place with Adam. The same arguments give the same steps."""

    def __init__(
        self,
        draft: Draft,
        examples: Sequence[Example],
        *,
        acceptance: float,
        epochs: int,
        loss: Loss = distillation_loss,
    ) -> None:
        """`acceptance` is the draft's before training."""
        self.done_steps = 0
        self._draft = draft
        self._loss = loss
        self._batches = [batch for epoch in range(epochs) for batch in _shuffled_batches(examples, seed=epoch)]
        self.steps = len(self._batches)
        model = draft.model
        if reply_tokens(examples) < _TOKENS_PER_EMBEDDING * draft.source.full_config.vocabulary:
            model.get_input_embeddings().requires_grad_(False)
            model.get_output_embeddings().requires_grad_(False)
        self._parameters = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self._peak_rate = _peak_rate(draft, acceptance)
        self._optimizer = torch.optim.Adam(self._parameters.values(), betas=(0.9, 0.98), fused=True)

    def step(self) -> float:
        """Trains on the next batch, and returns its mean loss."""
        batch = self._batches[self.done_steps]
        tokens = reply_tokens(batch)
        mean_loss = torch.zeros((), device=self._draft.device)
        for pack in packs(batch, self._draft.device):
            states = self._draft.states(pack)
            # The logits are the largest tensor by far, so each part of them is made, differentiated and dropped.
            detached = states.detach().requires_grad_()
            for rows, labels in zip(detached.split(LOGIT_ROWS), pack.labels.split(LOGIT_ROWS), strict=True):
                loss = self._loss(self._draft.logits(rows), labels).sum() / tokens
                loss.backward()
                mean_loss += loss.detach()
            states.backward(detached.grad)
        if not torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0).isfinite():
            raise StartupError(f"the gradient of step {self.done_steps + 1} is not finite; the draft may be damaged")
        self._optimizer.param_groups[0]["lr"] = self._rate()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.done_steps += 1
        return float(mean_loss)

    def state(self) -> Tensors:
        """Returns what `restore` needs, after at least one step. Adam's moments need no more than 16 bits."""
        tensors = {}
        for name, parameter in self._parameters.items():
            tensors[name] = parameter.detach().contiguous().cpu()
            for moment in _MOMENTS:
                tensors[f"{name}.{moment}"] = self._optimizer.state[parameter][moment].bfloat16().contiguous().cpu()
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Tensors, done_steps: int) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(tensors[name])
            state = {moment: tensors[f"{name}.{moment}"].to(parameter) for moment in _MOMENTS}
            self._optimizer.state[parameter] = state | {"step": torch.tensor(done_steps).to(parameter)}
        self.done_steps = done_steps

    def _rate(self) -> float:
        """The learning rate rises briefly, and then falls in a line towards 0."""
        rising = (self.done_steps + 1) / (1 + _WARM_UP_SHARE * self.steps)
        return self._peak_rate * min(rising, 1 - self.done_steps / self.steps)


@torch.no_grad()
def _peak_rate(draft: Draft, acceptance: float) -> float:
    """Returns _RELATIVE_RATE * (1 - acceptance) * rms(weights) / hidden.

    Adam moves each weight by about the rate, and families differ tenfold in the size of their weights. A wider layer
    adds up more such moves. A draft that is mostly wrong has further to go, and less to lose.
    """
    sizes = [weight.square().mean().sqrt() for weight in draft.model.model.layers.parameters() if weight.dim() > 1]
    rms = float(torch.stack(sizes).median())
    return _RELATIVE_RATE * (1 - acceptance) * rms / draft.source.full_config.hidden


def _shuffled_batches(examples: Sequence[Example], seed: int) -> list[list[Example]]:
    batches: list[list[Example]] = [[]]
    for example in random.Random(seed).sample(examples, len(examples)):
        if reply_tokens(batches[-1]) >= _STEP_TOKENS:
            batches.append([])
        batches[-1].append(example)
    return batches
