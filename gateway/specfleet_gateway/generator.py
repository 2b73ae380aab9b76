"""The interface between the HTTP and gRPC front ends and whatever makes the tokens."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from typing import Protocol

from specfleet_api.adapters import adapted_fingerprint
from specfleet_api.generation import Chunk, InvalidRequest, ModelInfo, Prompt, Request, Unavailable

MAX_REQUEST_BYTES = 4 * 1024 * 1024
"""The largest HTTP body or gRPC message."""


class Generator(Protocol):
    """A source of tokens: the engine in `specfleet serve`, and the router in `specfleet gateway`.

    Every method is called on the event loop, and raises `Unavailable` unless new requests can be served.
    """

    def model(self) -> ModelInfo: ...

    def generate(self, request: Request) -> AbstractAsyncContextManager[AsyncIterator[Chunk]]:
        """Entering admits the request, or raises `InvalidRequest` or `Overloaded`. Leaving stops the work.

        The chunks end with one that has a `finish_reason`, or with `Unavailable` or `RequestFailed`.
        """

    async def tokenize(self, prompt: Prompt) -> list[int]: ...

    async def detokenize(self, token_ids: Sequence[int]) -> str: ...

    async def token_names(self, token_ids: Sequence[int]) -> list[str]:
        """Returns each token's entry in the vocabulary."""

    async def describe_tokenizer(self) -> str:
        """Returns a JSON object, as text, with the tokenizer's class, special tokens and chat template."""


class UnknownModel(InvalidRequest):
    """The request names a model that is not served here."""


def find_model(generator: Generator, name: str, aliases: Collection[str]) -> ModelInfo:
    """Returns the served model if `name` is empty or one of its names, or else the model with the adapter `name`."""
    model = generator.model()
    check_model_name(model, name, aliases)
    if name in model.adapters:
        return replace(model, name=name, fingerprint=adapted_fingerprint(model.fingerprint, model.adapters[name]))
    return model


def check_model_name(model: ModelInfo, name: str, aliases: Collection[str]) -> None:
    """Raises `Unavailable` for an adapter that is on its way, and `UnknownModel` for any other name not served."""
    if not name or name in model.adapters or name in (model.name, *model.others, *aliases):
        return
    if name in model.pending_adapters:
        raise Unavailable(f"adapter {name!r} has yet to load; try again shortly")
    adapters = ", or an adapter that /v1/models lists" if model.adapters else ""
    raise UnknownModel("model", f"model {name!r:.200} is not served here; use {model.name!r}{adapters}")
