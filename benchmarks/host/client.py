"""Streams completions from a server on loopback, and reads the bytes only. Its stdin is a list of bodies."""

import asyncio
import json
import sys

_READ_PAUSE_S = 0.05
"""Reading seldom leaves the cores to the server."""


async def stream(port: int, body: object) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    data = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    status = await reader.readline()
    if b" 200 " not in status:
        raise RuntimeError(status + await reader.read())
    transport = writer.transport
    assert isinstance(transport, asyncio.Transport)
    while await reader.read(1 << 20):
        transport.pause_reading()
        await asyncio.sleep(_READ_PAUSE_S)
        transport.resume_reading()


async def main(port: int) -> None:
    await asyncio.gather(*(stream(port, body) for body in json.load(sys.stdin)))


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
