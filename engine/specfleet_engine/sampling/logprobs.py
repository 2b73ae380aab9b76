"""Log probabilities for one request, from the target's logits as they stood before any edit."""

import torch

from specfleet_api.generation import Logprob
from specfleet_engine.tokenizer.tokenizer import Tokenizer


class Logprobs:
    def __init__(self, tokenizer: Tokenizer, top: int, prompt: list[int] | None) -> None:
        """With a `prompt`, that is scored too."""
        self._tokenizer, self._top, self._prompt = tokenizer, min(top, tokenizer.size), prompt or []
        self.prompt = [Logprob(token, tokenizer.token_bytes(token), None) for token in self._prompt[:1]]
        self._rows: torch.Tensor | None = None

    @property
    def reading(self) -> bool:
        """Whether each of the prompt's tokens in a pass needs logits."""
        return len(self.prompt) < len(self._prompt)

    def read_prompt(self, first: int, rows: torch.Tensor) -> None:
        """The rows follow the tokens from the position `first`. After a preemption, some have been read before."""
        fresh = rows[len(self.prompt) - 1 - first :]
        self.prompt += self._score(fresh, self._prompt[len(self.prompt) :][: len(fresh)])

    def hold(self, rows: torch.Tensor) -> None:
        """One for each node of this step's tree."""
        self._rows = rows.clone()

    def along(self, nodes: list[int], tokens: tuple[int, ...]) -> tuple[Logprob, ...]:
        rows, self._rows = self._rows, None
        assert rows is not None
        return tuple(self._score(rows[nodes[: len(tokens)]], list(tokens)))

    def _score(self, rows: torch.Tensor, tokens: list[int]) -> list[Logprob]:
        if not tokens:
            return []
        logs, data = rows.float().log_softmax(1), self._tokenizer.token_bytes
        own, (values, best) = logs[torch.arange(len(tokens)), tokens].tolist(), logs.topk(self._top)
        return [
            Logprob(token, data(token), value, tuple(Logprob(t, data(t), v) for t, v in zip(ids, tops, strict=True)))
            for token, value, ids, tops in zip(tokens, own, best.tolist(), values.tolist(), strict=True)
        ]
