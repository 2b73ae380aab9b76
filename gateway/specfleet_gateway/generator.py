"""The interface between the HTTP and gRPC front ends and whatever makes the tokens."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from specfleet_api.generation import Chunk, InvalidRequest, ModelInfo, Prompt, Request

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


class UnknownModel(InvalidRequest):
    """The request names a model that is not served here."""


def find_model(generator: Generator, name: str, aliases: Collection[str]) -> ModelInfo:
    """Returns the served model if `name` is empty or one of its names, and raises `UnknownModel` otherwise."""
    model = generator.model()
    check_model_name(model, name, aliases)
    return model


def check_model_name(model: ModelInfo, name: str, aliases: Collection[str]) -> None:
    if name and name not in (model.name, *model.others, *aliases):
        raise UnknownModel("model", f"model {name!r:.200} is not served here; use {model.name!r}")
