"""Lines of any length from a stream. aiohttp's own reader refuses long ones, such as a pod's JSON."""

from collections.abc import AsyncIterable, AsyncIterator


async def split_lines(pieces: AsyncIterable[bytes], unended: bool = False) -> AsyncIterator[bytes]:
    """A last line with no line end may have been cut, so it counts only with `unended`."""
    rest = b""
    async for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            yield line
    if unended and rest:
        yield rest
