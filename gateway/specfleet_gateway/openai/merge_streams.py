"""Several requests as one stream."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from specfleet_api.generation import Chunk, Request
from specfleet_gateway.generator import Generator


@asynccontextmanager
async def merged(generator: Generator, requests: Sequence[Request]) -> AsyncIterator[AsyncIterator[Chunk]]:
    """As `Generator.generate`, for all of them or none."""
    if len(requests) == 1:
        async with generator.generate(requests[0]) as chunks:
            yield chunks
        return
    admissions, mail = asyncio.Queue[Exception | None](), asyncio.Queue[Chunk | Exception](len(requests))

    async def carry(request: Request) -> None:
        try:
            async with generator.generate(request) as chunks:
                admissions.put_nowait(None)
                async for chunk in chunks:
                    await mail.put(chunk)
        except Exception as error:
            admissions.put_nowait(error)
            await mail.put(error)

    async def read() -> AsyncIterator[Chunk]:
        left = len(requests)
        while left:
            if isinstance(chunk := await mail.get(), Exception):
                raise chunk
            left -= bool(chunk.finish_reason)
            yield chunk

    tasks: list[asyncio.Task[None]] = []
    try:
        for group in (requests[:1], requests[1:]):  # the first puts its prompt in the prefix cache for the others
            tasks += [asyncio.create_task(carry(request)) for request in group]
            for _ in group:
                if error := await admissions.get():
                    raise error
        yield read()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
