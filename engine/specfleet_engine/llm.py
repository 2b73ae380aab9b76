"""The engine as a Python class, without a server."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from specfleet_api.adapters import AdapterChoice
from specfleet_api.generation import MODEL_DEFAULTS, Chunk, InvalidRequest, Prompt, Request, Sampling
from specfleet_api.settings import EngineSettings
from specfleet_engine.core.build import load_engine
from specfleet_engine.loader.peft_adapter import fetch_adapter


class LLM:
    """Generates replies to batches of prompts, in this process. Use it from one thread, one call at a time."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """The settings are the fields of `EngineSettings`. A size may be a number of bytes, and an enum a string.

        `adapters` may map each name to a folder or a hub id.
        """
        self.engine = load_engine(EngineSettings(os.fspath(model), **settings))

    def set_adapter(self, name: str, source: str | os.PathLike[str] | None) -> None:
        """Adds or replaces the LoRA adapter of this name, from a folder or a hub id. None removes it."""
        adapters = self.engine.adapters
        adapters.offer(name, None if source is None else adapters.read(fetch_adapter(AdapterChoice.of(name, source))))

    def generate(
        self,
        prompts: Iterable[Prompt | list[int]],
        *,
        model: str | Sequence[str] = "",
        cache_salt: str = "",
        end_user: str = "",
        **sampling: Any,
    ) -> list[Chunk]:
        """Runs the prompts as a batch, and returns each whole reply as one chunk. Takes the fields of `Sampling`."""
        replies: dict[int, list[Chunk]] = {}
        for chunk in self.stream(prompts, model=model, cache_salt=cache_salt, end_user=end_user, **sampling):
            replies.setdefault(int(chunk.request_id), []).append(chunk)
        return [_join(replies[index]) for index in sorted(replies)]

    def stream(
        self,
        prompts: Iterable[Prompt | list[int]],
        *,
        model: str | Sequence[str] = "",
        cache_salt: str = "",
        end_user: str = "",
        **sampling: Any,
    ) -> Iterator[Chunk]:
        """Yields chunks as they are made. A chunk's `request_id` is its prompt's index.

        `model` names an adapter for all the prompts, or one for each. An empty name is the base model.
        `cache_salt` and `end_user` are the cache scope of all the prompts. Closing the iterator stops the work.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of prompts, not one string")
        engine = self.engine
        params = _read_sampling(sampling)
        inputs = [tuple(prompt) if isinstance(prompt, list) else prompt for prompt in prompts]
        names = self._read_models(model, len(inputs))
        if engine.busy:
            raise RuntimeError("an earlier stream is still open; read it to its end, or close it")
        sequences = [
            engine.prepare(Request(str(index), prompt, params, cache_salt=cache_salt, end_user=end_user, model=name))
            for index, (prompt, name) in enumerate(zip(inputs, names, strict=True))
        ]
        try:
            for sequence in sequences:
                engine.add(sequence)
            while engine.busy:
                yield from engine.step()
        finally:
            for sequence in sequences:
                engine.abort(sequence.id)

    def _read_models(self, model: str | Sequence[str], count: int) -> list[str]:
        """Returns a name for each of so many prompts."""
        names = [model] * count if isinstance(model, str) else list(model)
        if len(names) != count:
            raise InvalidRequest("model", f"model has {len(names)} names for {count} prompts")
        info = self.engine.adapters.info
        for name in names:
            if name and name != info.name and name not in info.adapters:
                known = ", ".join(map(repr, [info.name, *info.adapters]))
                raise InvalidRequest("model", f"model {name!r:.200} is not loaded; use one of {known}")
        return names


def _read_sampling(fields: dict[str, Any]) -> Sampling:
    """Builds `Sampling` from keyword arguments, each of which may also have the form that it has in an HTTP body."""
    if isinstance(fields.get("stop"), str):
        fields["stop"] = (fields["stop"],)
    if isinstance(fields.get("logit_bias"), dict):
        fields["logit_bias"] = tuple((int(token), bias) for token, bias in fields["logit_bias"].items())
    for name in ("schema", "call_schemas"):
        if isinstance(fields.get(name), dict):
            fields[name] = json.dumps(fields[name])
    return Sampling(**fields, unset=frozenset(MODEL_DEFAULTS) - fields.keys())


def _join(chunks: list[Chunk]) -> Chunk:
    return replace(
        chunks[-1],
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        text="".join(chunk.text for chunk in chunks),
        logprobs=tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        prompt_logprobs=chunks[0].prompt_logprobs,
    )
