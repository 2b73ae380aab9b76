"""Probes and hooks. They reach only the pod's own address."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from yarl import URL

from specfleet_cli.cluster.agent.api import Json


@dataclass(frozen=True)
class Actions:
    address: str
    ports: Mapping[str, int]
    env: Mapping[str, str]
    cwd: Path

    async def succeeds(self, action: Json, timeout_s: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                if "httpGet" in action:
                    return await self._get(action["httpGet"])
                if "exec" in action:
                    return await self._execute(action["exec"]["command"])
                if "sleep" in action:
                    await asyncio.sleep(action["sleep"]["seconds"])
                else:
                    _, writer = await asyncio.open_connection(self.address, self._port(action["tcpSocket"]))
                    writer.close()
                return True
        except (OSError, ValueError, aiohttp.ClientError):
            return False

    async def verdicts(self, probe: Json, began: float) -> AsyncIterator[bool]:
        """Yields the probe's result whenever it has come often enough in a row to count."""
        await asyncio.sleep(began + probe.get("initialDelaySeconds", 0) - time.monotonic())
        last, streak = None, 0
        while True:
            passed = await self.succeeds(probe, probe["timeoutSeconds"])
            last, streak = passed, streak + 1 if passed == last else 1
            if streak >= probe["successThreshold" if passed else "failureThreshold"]:
                yield passed
            await asyncio.sleep(probe["periodSeconds"])

    def _port(self, action: Json) -> int:
        return int(self.ports.get(action["port"], action["port"]))

    async def _get(self, action: Json) -> bool:
        # The path is parsed apart from the host, so that nothing in it can name another one.
        target = URL(action["path"])
        url = URL.build(scheme=action["scheme"].lower(), host=self.address, port=self._port(action))
        url = url.with_path(target.path).with_query(target.query)
        headers = [(header["name"], header["value"]) for header in action.get("httpHeaders", [])]
        async with (
            aiohttp.ClientSession() as session,
            session.get(url, headers=headers, allow_redirects=False, ssl=False) as response,
        ):
            return 200 <= response.status < 400

    async def _execute(self, command: list[str]) -> bool:
        null = subprocess.DEVNULL
        child = subprocess.Popen(
            command, env=self.env, cwd=self.cwd, stdin=null, stdout=null, stderr=null, start_new_session=True
        )
        try:
            await exited(child)
        finally:
            code = reap(child)
        return code == 0


async def exited(child: subprocess.Popen[bytes]) -> None:
    """Leaves the child unreaped, so that its pid cannot pass to another process before `reap`."""
    while not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        await asyncio.sleep(0.1)


def reap(child: subprocess.Popen[bytes]) -> int:
    """Ends the child's whole process group, as the end of a container would, and returns its exit code."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    code = child.wait()
    return code if code >= 0 else 128 - code
