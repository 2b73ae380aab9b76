"""The engine without a server."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from specfleet_api.generation import MODEL_DEFAULTS, Chunk, Prompt, Request, Sampling
from specfleet_api.settings import EngineSettings
from specfleet_engine.core.build import load_engine


class LLM:
    """For one thread, and one call at a time."""

    def __init__(self, model: str, **settings: Any) -> None:
        """The settings are the fields of `EngineSettings`."""
        self.engine = load_engine(EngineSettings(model, **settings))

    def generate(self, prompts: Iterable[Prompt | list[int]], **sampling: Any) -> list[Chunk]:
        """Runs the prompts as a batch, and gives each whole reply as one chunk. Takes the fields of `Sampling`."""
        replies: dict[int, list[Chunk]] = {}
        for chunk in self.stream(prompts, **sampling):
            replies.setdefault(int(chunk.request_id), []).append(chunk)
        return [_joined(replies[place]) for place in sorted(replies)]

    def stream(self, prompts: Iterable[Prompt | list[int]], **sampling: Any) -> Iterator[Chunk]:
        """A chunk's `request_id` is its prompt's place. Closing the iterator stops the work."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not one string")
        how, engine = _sampling(sampling), self.engine
        given = [tuple(prompt) if isinstance(prompt, list) else prompt for prompt in prompts]
        if engine.busy:
            raise RuntimeError("an earlier stream is still open; read it to its end, or close it")
        sequences = [engine.prepare(Request(str(place), prompt, how)) for place, prompt in enumerate(given)]
        try:
            for sequence in sequences:
                engine.add(sequence)
            while engine.busy:
                yield from engine.step()
        finally:
            for sequence in sequences:
                engine.abort(sequence.id)


def _sampling(fields: dict[str, Any]) -> Sampling:
    """Takes each field also in the form that it has in a request's body."""
    if isinstance(stop := fields.get("stop"), str):
        fields["stop"] = (stop,)
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = tuple((int(token), value) for token, value in bias.items())
    for name in ("schema", "call_schemas"):
        if isinstance(fields.get(name), dict):
            fields[name] = json.dumps(fields[name])
    return Sampling(**fields, unset=frozenset(MODEL_DEFAULTS) - fields.keys())


def _joined(chunks: list[Chunk]) -> Chunk:
    return replace(
        chunks[-1],
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        text="".join(chunk.text for chunk in chunks),
        logprobs=tuple(each for chunk in chunks for each in chunk.logprobs),
        prompt_logprobs=chunks[0].prompt_logprobs,
    )
