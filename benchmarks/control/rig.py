"""Real engine processes under the operator's own scrape, decide and Control. Only the API server is left out."""

import asyncio
import copy
import json
import os
import secrets
import subprocess
import sys
import time
import uuid
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import aiohttp

from specfleet_api.policy import Policy
from specfleet_api.resource import Spec
from specfleet_api.settings import CONTROL_TOKEN_ENV, EngineSettings
from specfleet_cli.cluster.ports import free_ports
from specfleet_operator.apply.engines import configure_engines
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import Change, Decision, PolicyState
from specfleet_operator.runtimes.control import ControlClient

INTERVAL_S = 5
_POD_TIMEOUT_S = 2
_CORE_TURN_S = 0.5


@dataclass
class Speed:
    tokens: int = 0
    seconds: float = 0

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


class Rig:
    def __init__(self, settings: EngineSettings, pods: list[Pod], ports: list[int], session: aiohttp.ClientSession):
        self.settings = settings
        self.pods = pods
        self.token = secrets.token_hex()
        self._port, self._control_port = ports
        self._session = session
        self._decision = Decision(PolicyState(), settings.policy, len(pods), 0)
        """The operator's last."""
        self.decisions: list[tuple[float, Change]] = []
        self.pids: list[int] = []

    @property
    def policy(self) -> Policy:
        """The last that the operator decided."""
        return self._decision.policy

    def only(self, index: int) -> "Rig":
        """One of the replicas, as a fleet of its own."""
        rig = copy.copy(self)
        rig.pods = [self.pods[index]]
        rig.pids = [self.pids[index]]
        return rig

    async def rotate_cores(self) -> None:
        """Runs until cancelled. Each replica has one core, and a turn on each, since cores differ in their noise."""
        cores = sorted(os.sched_getaffinity(0))[: len(self.pids)]
        for turn in count():
            for place, pid in enumerate(self.pids):
                for thread in Path(f"/proc/{pid}/task").iterdir():
                    with suppress(ProcessLookupError):
                        os.sched_setaffinity(int(thread.name), {cores[(place + turn) % len(cores)]})
            await asyncio.sleep(_CORE_TURN_S)

    def _url(self, pod: Pod, path: str) -> str:
        return f"http://{pod.ip}:{self._port}{path}"

    async def wait_ready(self, pod: Pod, process: subprocess.Popen[bytes]) -> None:
        while process.poll() is None:
            try:
                async with self._session.get(self._url(pod, "/health")) as response:
                    if response.ok:
                        return
            except aiohttp.ClientConnectionError:
                pass
            await asyncio.sleep(0.5)
        raise SystemExit(f"the engine exited with {process.returncode}")

    async def set_policy(self, policy: Policy) -> None:
        decision = Decision(PolicyState(), policy, len(self.pods), 0)
        if problems := await configure_engines(ControlClient(60, self._control_port), self._seen(self.pods), decision):
            raise SystemExit(problems[0])

    async def depths(self) -> list[int | None]:
        """The K that each replica reports."""
        pods = await Scraper(self._session, _POD_TIMEOUT_S, self._port).scrape(self.pods)
        return [pod.reading.policy and pod.reading.policy.k for pod in pods]

    def _seen(self, pods: Iterable[Pod]) -> Observation:
        return Observation(tuple(pods), token=self.token)

    async def operate(self, k: int) -> None:
        """Runs until cancelled, on the spec's defaults."""
        models = {"target": {"model": self.settings.model}, "draft": {"model": self.settings.draft}}
        spec = Spec.model_validate(models | {"speculation": {"k": k}, "replicas": len(self.pods)})
        scraper = Scraper(self._session, _POD_TIMEOUT_S, self._port)
        control = ControlClient(_POD_TIMEOUT_S, self._control_port)
        self._decision = Decision(PolicyState(), Policy(k=k), len(self.pods), 0)
        started = time.monotonic()
        self.decisions = []
        while True:
            due = time.monotonic() + INTERVAL_S
            seen = self._seen(await scraper.scrape(self.pods))
            self._decision = decide(spec, seen, self._decision.state, time.time())
            await configure_engines(control, seen, self._decision)
            for change in self._decision.changes:
                self.decisions.append((time.monotonic() - started, change))
                print(f"  {self.decisions[-1][0]:4.0f} s  {change.action}  {change.reason}", flush=True)
            await asyncio.sleep(due - time.monotonic())

    async def ask(self, pod: Pod, prompt: str, tokens: int, chat: bool = True, **fields: object) -> Speed:
        """One request, greedy by default and timed from its first token. Its salt hides other replies from lookup."""
        body = {"model": self.settings.model, "max_tokens": tokens, "temperature": 0, "cache_salt": uuid.uuid4().hex}
        body |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}} | fields
        body |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        marks = []
        async with self._session.post(self._url(pod, f"/v1/{'chat/' * chat}completions"), json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if line.startswith(b"data: {") and (made := json.loads(line[6:])["usage"]["completion_tokens"]):
                    marks.append((made, time.monotonic()))
        return Speed(marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1])

    async def keep_asking(self, prompts: Iterator[str], tokens: int, chat: bool = True) -> None:
        """Runs until cancelled, with one client on each replica."""

        async def client(pod: Pod) -> None:
            while True:
                await self.ask(pod, next(prompts), tokens, chat)

        await asyncio.gather(*map(client, self.pods))


@asynccontextmanager
async def meanwhile(*jobs: Coroutine[object, object, None]) -> AsyncIterator[None]:
    """Runs the coroutines during the block. If one fails, so does the block."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        yield
        for task in tasks:
            task.cancel()


@asynccontextmanager
async def engines(settings: EngineSettings, replicas: int = 1) -> AsyncIterator[Rig]:
    pods = [Pod(str(index), uid=str(index), ip=f"127.0.0.{1 + index}") for index in range(replicas)]
    ports = free_ports(2)
    if replicas > 1:
        settings = replace(settings, threads=1)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        rig = Rig(settings, pods, ports, session)
        with ExitStack() as running:
            for pod in pods:  # in turn, since each times its cost curves as it starts
                flags = [f"--host={pod.ip}", f"--port={ports[0]}", "--grpc-port=0", f"--control-port={ports[1]}"]
                process = running.enter_context(_serve([*flags, *settings.to_args()], rig.token))
                rig.pids.append(process.pid)
                await rig.wait_ready(pod, process)
            yield rig


@contextmanager
def _serve(arguments: list[str], token: str) -> Iterator[subprocess.Popen[bytes]]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("SPECFLEET_")}
    command = [sys.executable, "-m", "specfleet_cli", "serve", *arguments]
    with subprocess.Popen(command, env=env | {CONTROL_TOKEN_ENV: token}, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()
