"""Counts a request's tokens on the way to bundled engines, whose every chunk has the totals."""

import contextlib
from collections.abc import AsyncIterator, Sequence

from specfleet_api.generation import (
    Chunk,
    InvalidRequest,
    ModelInfo,
    Overloaded,
    Prompt,
    Request,
    RequestFailed,
    Unavailable,
)
from specfleet_gateway.endpoint.visit import Visit
from specfleet_gateway.generator import Generator


class MeteredRouter:
    """The `Generator` of one HTTP request. A prompt counts once, however many choices it has."""

    def __init__(self, router: Generator, visit: Visit) -> None:
        self._router = router
        self._visit = visit
        self._uncounted: dict[str, Prompt] = {}
        """The prompts that a replica has admitted, until their first chunk, by the id of their first choice."""
        self._prompt_tokens = 0
        self._reply_tokens = 0

    def model(self) -> ModelInfo:
        return self._router.model()

    @contextlib.asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[AsyncIterator[Chunk]]:
        async with self._router.generate(request) as chunks:
            self._visit.begun = True
            if request.sampling.choice == 0:
                self._uncounted[request.id] = request.prompt
            yield self._counting(request, chunks)

    async def tokenize(self, prompt: Prompt) -> list[int]:
        return await self._router.tokenize(prompt)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return await self._router.detokenize(token_ids)

    async def token_names(self, token_ids: Sequence[int]) -> list[str]:
        return await self._router.token_names(token_ids)

    async def describe_tokenizer(self) -> str:
        return await self._router.describe_tokenizer()

    async def settle(self, prompt_estimate_tokens: int) -> None:
        """Counts the prompts of a client that has left before their first token, since an engine may have read them."""
        try:
            for prompt in self._uncounted.values():
                self._prompt_tokens += len(prompt if isinstance(prompt, tuple) else await self.tokenize(prompt))
                self._visit.usage.update(self._prompt_tokens, self._reply_tokens)
        except (InvalidRequest, Overloaded, Unavailable, RequestFailed):
            prompt_tokens = max(self._prompt_tokens, prompt_estimate_tokens)
            self._visit.usage.update(prompt_tokens, self._reply_tokens, is_exact=False)

    async def _counting(self, request: Request, chunks: AsyncIterator[Chunk]) -> AsyncIterator[Chunk]:
        usage = self._visit.usage
        counted_tokens = 0
        try:
            async for chunk in chunks:
                usage.note_token()
                if self._uncounted.pop(request.id, None) is not None:
                    self._prompt_tokens += chunk.prompt_tokens
                self._reply_tokens += chunk.completion_tokens - counted_tokens
                counted_tokens = chunk.completion_tokens
                usage.update(self._prompt_tokens, self._reply_tokens)
                yield chunk
        except Exception:
            usage.broke_off = True
            raise
