"""Drives real servers. One runs at a time, and the other is frozen."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TypeVar
from weakref import WeakKeyDictionary

import aiohttp

from benchmarks.compare.servers import Server, Servers
from benchmarks.vllm_runtime.results import Cell, PhaseRun, Run
from benchmarks.vllm_runtime.settings import BLOCK_TOKENS, PLAIN, Draft, Launcher, Setting
from benchmarks.vllm_runtime.traffic import GROUPS, Phase, PromptBuilder, mixed, round_shape, trace_prompts
from benchmarks.vllm_runtime.window import time_window
from specfleet_api import metrics as names
from specfleet_cli.bench import speculation
from specfleet_cli.bench.client import Client
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.load import closed_loop
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.request import RequestOptions, RequestResult

_OPTIONS = RequestOptions(
    "", ignore_eos=True, chat=False, cache_salt=False, extra={"add_special_tokens": False}, timeout_s=900
)
_WARM_UP_TOKENS = 8
_RAMP_STEPS = 8
"""More steps than the first request of a batch takes before the last one joins it."""
_SETTLE_S = 0.1
"""A server is frozen this long after its last reply, when it has finished that step."""
T = TypeVar("T")


@dataclass
class Rig:
    """Runs one setting at a time, starting its server if need be. Every server gets the same warm-up."""

    launcher: Launcher
    servers: Servers
    prompts: dict[str, list[str]]
    tokens: int
    """The length of a reply in the trace, and of a timed window with the good draft."""
    _began_s: float = field(default_factory=time.monotonic)
    _models: WeakKeyDictionary[Server, str] = field(default_factory=WeakKeyDictionary)

    def keep_only(self, *settings: Setting) -> None:
        """Ends all other servers, to make room for these."""
        self.servers.keep_only(map(self.launcher.launch, settings))

    def build_prompts(self, builder: PromptBuilder) -> None:
        """Has plain vLLM begin each reply. One that would end within a request is left out."""

        async def work(_: Server, client: Client, options: RequestOptions) -> list[RequestResult]:
            options = replace(options, max_tokens=BLOCK_TOKENS + self.tokens, ignore_eos=False)
            return await _ask(client, builder.openings, options, len(builder.openings))

        replies = self._drive(PLAIN, work)
        for group in GROUPS:
            begun = [(str(reply.prompt.content), reply.text) for reply in replies if reply.prompt.group == group]
            texts = [builder.resumed(opening, reply, self.tokens) for opening, reply in begun]
            if not any(texts):
                raise BenchError(f"every reply in the group {group} is too short; lower --tokens")
            self.prompts[group] = [text for text in texts if text]

    def measure(self, setting: Setting, cell: Cell, round_: int) -> Run:
        """Times a round, whose number decides its prompts. Round 0 is the screening, and warms a server up."""
        batches, tokens_each = round_shape(cell, self.tokens)

        async def work(server: Server, client: Client, options: RequestOptions) -> Run:
            most_tokens = (tokens_each + _RAMP_STEPS) * (1 + max(setting.k, self.launcher.max_k))
            windows = []
            before = server.others_cpu_s()
            began_s = time.monotonic()
            for batch in range(round_ * batches, (round_ + 1) * batches):
                texts = mixed(self.prompts, batch * cell.load, cell.load)
                windows.append(await time_window(client, texts, replace(options, max_tokens=most_tokens), tokens_each))
                await _ask(client, [Prompt(texts[0])], replace(options, max_tokens=1), 1)  # outlasts the aborted step
            server.warmed_at.add(cell.load)
            other_cores = server.other_cores_since(before, time.monotonic() - began_s)
            return Run(sum(each.tokens for each in windows), sum(each.seconds for each in windows), other_cores)

        run = self._drive(setting, work)
        self._log(setting, f"{cell.load:2} at once, round {round_}: {run.tokens_per_s:6.2f} tokens/s")
        return run

    def warm_up(self, setting: Setting, cell: Cell) -> None:
        """Runs round 0 if this server has not yet met the load."""
        with self.servers.running(self.launcher.launch(setting)) as server:
            warm = cell.load in server.warmed_at
        if not warm:
            self.measure(setting, cell, 0)

    def play(self, setting: Setting, phases: Sequence[Phase], index: int) -> PhaseRun:
        """Plays one phase of the trace."""
        phase = phases[index]
        prompts = trace_prompts(self.prompts, phases)[index]

        async def work(server: Server, client: Client, options: RequestOptions) -> PhaseRun:
            options = replace(options, max_tokens=self.tokens)
            return await _play_phase(server, client, prompts, options=options, clients=phase.clients)

        run = self._drive(setting, work)
        self._log(setting, f"{phase.label}: {1000 * fmean(run.tpots_s):.0f} ms a token")
        return run

    def _drive(self, setting: Setting, work: Callable[[Server, Client, RequestOptions], Awaitable[T]]) -> T:
        async def session(server: Server) -> T:
            async with Client(server.url) as client:
                if server not in self._models:
                    self._models[server] = await self._check_and_warm_up(client, setting)
                return await work(server, client, replace(_OPTIONS, model=self._models[server]))

        with self.servers.running(self.launcher.launch(setting)) as server:
            try:
                outcome = asyncio.run(session(server))
            except (BenchError, aiohttp.ClientError, TimeoutError) as error:
                raise BenchError(f"{setting.name} failed: {str(error) or 'no answer'}; see {server.log}") from error
            time.sleep(_SETTLE_S)
        return outcome

    async def _check_and_warm_up(self, client: Client, setting: Setting) -> str:
        """Checks a new server, has it cache the prompts and decode a little, and returns its model's name."""
        self._log(setting, "started")
        options = replace(_OPTIONS, model=await client.first_model(), max_tokens=2)
        if setting.ours and setting.draft != Draft.NONE:
            lines = (await client.metrics()).splitlines()
            if not any(line.startswith(names.PLUGIN) and 'live="true"' in line for line in lines):
                raise BenchError("the plugin does not control K")
        if prompts := [Prompt(text) for texts in self.prompts.values() for text in texts]:
            await _ask(client, prompts, options, len(prompts))
            await _ask(client, prompts[:1], replace(options, max_tokens=_WARM_UP_TOKENS), 1)
        return options.model

    def _log(self, setting: Setting, text: str) -> None:
        minutes = (time.monotonic() - self._began_s) / 60
        print(f"{minutes:4.1f} min  draft {setting.draft:6} {setting.name:15} {text}", file=sys.stderr)


async def _play_phase(
    server: Server, client: Client, prompts: list[Prompt], *, options: RequestOptions, clients: int
) -> PhaseRun:
    counters = await client.metrics()
    before = server.others_cpu_s()
    began_s = time.monotonic()
    results = await _ask(client, prompts, options, clients)
    other_cores = server.other_cores_since(before, time.monotonic() - began_s)
    later = await client.metrics()
    tpots_s = [result.tpot_s for result in results if result.tpot_s is not None]
    if len(tpots_s) < len(results):
        raise BenchError("a reply came in one piece, so it has no time per token; raise --tokens")
    return PhaseRun(
        tpots_s=tpots_s,
        texts=[result.text for result in results],
        mean_k=speculation.mean_k_between(counters, later),
        tokens_per_step=speculation.stats_between(counters, later).tokens_per_step,
        other_cores=other_cores,
    )


async def _ask(client: Client, prompts: list[Prompt], options: RequestOptions, clients: int) -> list[RequestResult]:
    results = (await closed_loop(client, prompts, options, clients)).results
    for result in results:
        if result.error:
            raise BenchError(result.error)
    return results
