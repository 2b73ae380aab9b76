"""Splits a stream into lines of any length. aiohttp's own reader refuses long ones."""

from collections.abc import AsyncIterable, AsyncIterator


async def split_lines(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yields each line without its end. The last one need not have an end."""
    rest = b""
    async for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            yield line
    if rest:
        yield rest
