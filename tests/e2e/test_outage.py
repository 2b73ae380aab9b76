"""The operator as a process of its own, behind a relay that can cut it off from the API server."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from tests.support.deployment import NO_PODS, SYSTEM, Resource, eventually, operator_down

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "specfleet_cli", "operator", "--port=0", "--interval=1"]
OUTAGE_S = int(os.environ.get("SPECFLEET_TEST_OUTAGE_S", 12))
"""By default, just long enough for the API server to forget a revoked token."""


class Relay:
    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.port = 0
        self.writers = []

    async def open(self):
        self.server = await asyncio.start_server(self.connect, "127.0.0.1", self.port)
        self.port = self.server.sockets[0].getsockname()[1]

    def cut(self):
        self.server.close()
        for writer in self.writers:
            writer.transport.abort()

    async def connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.upstream_port)
        self.writers += [writer, far_writer]
        await asyncio.gather(self.copy(reader, far_writer), self.copy(far_reader, writer))

    async def copy(self, reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()


@pytest.mark.full
async def test_watches_and_the_loop_resume_after_an_outage_in_which_the_token_rotated(cluster, namespace, tmp_path):
    def issue_token(anchor):
        """The token is valid for as long as the Secret `anchor` exists."""
        cluster.kubectl("-n", SYSTEM, "create", "secret", "generic", anchor)
        bound = ("--bound-object-kind=Secret", f"--bound-object-name={anchor}")
        (tmp_path / "token").write_text(cluster.kubectl("-n", SYSTEM, "create", "token", "specfleet-operator", *bound))

    config = json.loads(cluster.kubectl("config", "view", "--flatten", "-o", "json"))
    server = config["clusters"][0]["cluster"]
    relay = Relay(urlsplit(server["server"]).port)
    await relay.open()
    server["server"] = f"https://127.0.0.1:{relay.port}"
    config["users"][0]["user"] = {"tokenFile": str(tmp_path / "token")}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    issue_token("first")

    command = [*COMMAND, f"--kubeconfig={tmp_path / 'kubeconfig'}", f"--lease={SYSTEM}/specfleet-operator"]
    log = tmp_path / "log"
    with operator_down(cluster), log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as operator:
        try:
            chat = Resource(cluster, namespace, NO_PODS)
            await asyncio.to_thread(chat.condition, "Ready")
            relay.cut()
            issue_token("second")
            cluster.kubectl("-n", SYSTEM, "delete", "secret", "first")
            chat.patch(replicas=1)
            await asyncio.sleep(OUTAGE_S)
            assert chat.status["decisions"] == []
            await asyncio.to_thread(eventually, lambda: "no longer leading" in log.read_text())

            await relay.open()
            await asyncio.to_thread(chat.decided, "ScaleUp")
            await asyncio.to_thread(Resource(cluster, namespace, NO_PODS, "later").condition, "Ready")
            operator.terminate()
            assert await asyncio.to_thread(operator.wait, 30) == 0
        finally:
            operator.kill()
            relay.cut()


@pytest.mark.parametrize(("args", "complaint"), [([], "pass --kubeconfig"), (["--kubeconfig=absent"], "absent")])
def test_the_home_kubeconfig_is_never_used(cluster, tmp_path, args, complaint):
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(cluster.kubectl("config", "view", "--flatten"))
    done = subprocess.run([*COMMAND, *args], env={"HOME": str(tmp_path)}, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert complaint in done.stderr
