"""A `specfleet gateway` process in front of real engines."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from itertools import count

import grpc
import httpx
import openai

from specfleet_api import metrics
from specfleet_api.proto import specfleet_pb2_grpc as stubs
from tests.support.server import ENV, FREE_PORTS, Server, eventually

_NUMBERS = count()


def folder_in(root):
    (folder := root / f"process-{next(_NUMBERS)}").mkdir()
    return folder


class Beside(Server):
    """Another `specfleet` command, with a `Server`'s clients."""

    def __init__(self, root, model, *command, env=None, python=("-m", "specfleet_cli")):
        self.folder, self.model = folder_in(root), model
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w") as stderr:
            command = [sys.executable, *python, command[0], *FREE_PORTS, *command[1:]]
            self.process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=ENV | (env or {}))

    def __enter__(self):
        try:
            self.url, self.grpc_address = self._wait_for("stderr", r"listening on (\S+) grpc=([\d.:]+)").groups()
        except BaseException:
            self.process.kill()
            raise
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, http_client=transport)
        self.channel = self.control_channel = grpc.insecure_channel(self.grpc_address, [("grpc.enable_http_proxy", 0)])
        self.generation = stubs.GenerationStub(self.channel)
        return self


def logged(server):
    return [json.loads(line) for line in (server.folder / "stdout").read_text().splitlines() if line.startswith("{")]


@contextmanager
def gateway(root, engines, *flags, serving=None, **options):
    addresses = [f"--engine={engine.grpc_address}" for engine in engines]
    with Beside(root, engines[0].model, "gateway", *addresses, *flags, **options) as front:
        eventually(lambda: front.metric(metrics.REPLICAS) == (len(engines) if serving is None else serving))
        yield front
        assert "Traceback" not in front.stderr


@contextmanager
def engines(root, number, model, *flags, **options):
    with ExitStack() as stack:
        starting = [Server(folder_in(root), model, *flags, **options) for _ in range(number)]
        for each in starting:
            stack.callback(each.process.kill)
        yield [stack.enter_context(each) for each in starting]


def busy(servers):
    return eventually(
        lambda: next((s for s in servers if s.process.poll() is None and s.metric(metrics.RUNNING)), None)
    )
