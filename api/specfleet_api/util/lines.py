"""Splits a stream into lines of any length. aiohttp's own reader refuses long ones."""

from collections.abc import AsyncIterable, AsyncIterator


async def split_lines(pieces: AsyncIterable[bytes], unended: bool = False) -> AsyncIterator[bytes]:
    """Yields each line without its end. A last line with no end may have been cut, so it needs `unended`."""
    rest = b""
    async for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            yield line
    if unended and rest:
        yield rest
