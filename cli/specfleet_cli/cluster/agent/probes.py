"""Runs a container's probes and lifecycle hooks."""

import asyncio
import subprocess
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from yarl import URL

from specfleet_cli.cluster.agent.api import Json
from specfleet_cli.cluster.agent.children import reap, wait_for_exit


@dataclass(frozen=True)
class HandlerRunner:
    """Runs the `httpGet`, `tcpSocket`, `exec` and `sleep` handlers of one container. It dials only the pod itself."""

    address: str
    named_ports: Mapping[str, int]
    env: Mapping[str, str]
    cwd: Path

    async def succeeds(self, handler: Json, timeout_s: float | None) -> bool:
        try:
            async with asyncio.timeout(timeout_s):
                if "httpGet" in handler:
                    return await self._http_get(handler["httpGet"])
                if "exec" in handler:
                    return await self._exec(handler["exec"]["command"])
                if "sleep" in handler:
                    await asyncio.sleep(handler["sleep"]["seconds"])
                else:
                    _, writer = await asyncio.open_connection(self.address, self._port(handler["tcpSocket"]))
                    writer.close()
                return True
        except (OSError, ValueError, aiohttp.ClientError):
            return False

    async def probe_results(self, probe: Json, started_at: float) -> AsyncIterator[bool]:
        """Probes for ever, and yields each result that has reached its success or failure threshold."""
        await asyncio.sleep(started_at + probe.get("initialDelaySeconds", 0) - time.monotonic())
        previous = None
        streak = 0
        while True:
            passed = await self.succeeds(probe, probe["timeoutSeconds"])
            streak = streak + 1 if passed == previous else 1
            previous = passed
            if streak >= probe["successThreshold" if passed else "failureThreshold"]:
                yield passed
            await asyncio.sleep(probe["periodSeconds"])

    def _port(self, handler: Json) -> int:
        return int(self.named_ports.get(handler["port"], handler["port"]))

    async def _http_get(self, handler: Json) -> bool:
        # The path is parsed apart from the host, so that nothing in it can name another host.
        target = URL(handler["path"])
        url = URL.build(scheme=handler["scheme"].lower(), host=self.address, port=self._port(handler))
        url = url.with_path(target.path).with_query(target.query)
        headers = [(header["name"], header["value"]) for header in handler.get("httpHeaders", [])]
        async with (
            aiohttp.ClientSession() as session,
            session.get(url, headers=headers, allow_redirects=False, ssl=False) as response,
        ):
            return 200 <= response.status < 400

    async def _exec(self, command: list[str]) -> bool:
        null = subprocess.DEVNULL
        child = subprocess.Popen(
            command, env=self.env, cwd=self.cwd, stdin=null, stdout=null, stderr=null, start_new_session=True
        )
        try:
            await wait_for_exit(child)
        finally:
            code = reap(child)
        return code == 0
