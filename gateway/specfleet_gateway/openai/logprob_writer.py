"""Writes log probabilities in the forms of OpenAI's and vLLM's replies."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from specfleet_api.generation import Logprob

_MIN_LOGPROB = -9999.0
"""JSON has no infinity, and OpenAI writes this in its place."""


@dataclass(frozen=True)
class LogprobWriter:
    top: int
    """How many of a token's alternatives are shown."""
    as_ids: bool = False
    """Whether a token is named by its id, in place of its text."""

    def name(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token}" if self.as_ids else logprob.data.decode(errors="backslashreplace")

    def alternatives(self, logprob: Logprob) -> dict[str, float | None] | None:
        """Returns the top tokens together with the chosen one, or None for a prompt's first token."""
        if logprob.value is None:
            return None
        return {self.name(each): finite_value(each) for each in (*logprob.top[: self.top], logprob)}

    def chat_entry(self, logprob: Logprob) -> dict[str, Any]:
        return self._entry(logprob) | {"top_logprobs": list(map(self._entry, logprob.top[: self.top]))}

    def by_id(self, prompt: Iterable[Logprob]) -> list[dict[str, Any] | None]:
        """Returns vLLM's `prompt_logprobs`: for each token but the first, it and the top ones, by their ids."""
        return [None if logprob.value is None else self._ranked(logprob) for logprob in prompt]

    def _entry(self, logprob: Logprob) -> dict[str, Any]:
        return {"token": self.name(logprob), "logprob": finite_value(logprob), "bytes": list(logprob.data)}

    def _ranked(self, logprob: Logprob) -> dict[str, Any]:
        """The token itself comes first, as in vLLM."""
        ranked = [(logprob.rank, logprob), *enumerate(logprob.top[: self.top], 1)]
        return {
            str(each.token): {"logprob": finite_value(each), "rank": rank, "decoded_token": self.name(each)}
            for rank, each in ranked
        }


def finite_value(logprob: Logprob) -> float | None:
    return None if logprob.value is None else max(_MIN_LOGPROB, logprob.value)
