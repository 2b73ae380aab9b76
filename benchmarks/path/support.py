"""Servers on loopback, and a client for them."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from specfleet_api.settings import CONTROL_TOKEN_ENV

SPECFLEET = ("-m", "specfleet_cli")
PORTS = ("--port=0", "--grpc-port=0")
_TOKEN = uuid.uuid4().hex


class Server(NamedTuple):
    pid: int
    url: str
    grpc: str


class Reply(NamedTuple):
    text: str
    first_s: float
    """The time to the first chunk."""
    usage: dict[str, Any]


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=1800))


@asynccontextmanager
async def server(
    folder: Path, http: aiohttp.ClientSession, *arguments: str, python: str = sys.executable
) -> AsyncIterator[Server]:
    """Runs Python with these arguments, and yields once the server that it starts is healthy."""
    log = folder / uuid.uuid4().hex
    with log.open("w") as file:
        env = os.environ | {CONTROL_TOKEN_ENV: _TOKEN}
        process = subprocess.Popen([python, *arguments], stdout=file, stderr=file, env=env)
    try:
        while True:
            line = re.search(r"listening on (\S+) (?:grpc=([\d.:]+)|admin=)", log.read_text())
            if line and (await http.get(f"{line[1]}/health")).ok:
                break
            assert process.poll() is None, log.read_text()
            await asyncio.sleep(0.2)
        yield Server(process.pid, line[1], line[2] or "")
    finally:
        process.kill()
        process.wait()


async def metric(http: aiohttp.ClientSession, url: str, name: str) -> float:
    """Returns the sum of the metric's samples."""
    families = text_string_to_metric_families(await (await http.get(f"{url}/metrics")).text())
    return sum(sample.value for family in families for sample in family.samples if sample.name == name)


async def chat(http: aiohttp.ClientSession, url: str, messages: list[dict[str, str]], **body: Any) -> Reply:
    """Streams one greedy chat completion."""
    body |= {"messages": messages, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    began = time.perf_counter()
    first_at = 0.0
    text = ""
    usage = {}
    async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                first_at = first_at or time.perf_counter()
                text += "".join(choice["delta"]["content"] for choice in event["choices"])
                usage = event["usage"]
    return Reply(text, first_at - began, usage)
