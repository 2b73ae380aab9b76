"""One timed run of one contender."""

import asyncio
import sys
import time
from dataclasses import replace
from pathlib import Path

import grpc

from benchmarks import machine
from benchmarks.compare.contenders import CONTROL_TOKEN, GIB, Contender
from benchmarks.compare.results import SCREENING, Reply, Run, Section
from benchmarks.compare.servers import Server, Servers
from specfleet_api.policy import Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.proto.specfleet_pb2_grpc import ControlStub
from specfleet_cli.bench.client import Client
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.load import LoadRun, closed_loop
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.request import RequestOptions, RequestResult

_WARM_UP = Prompt("Describe a lighthouse at dawn.")
"""The prompt of the untimed requests before each run."""
_TIMEOUT_S = 600
"""The limit for one request."""
_TOKENIZER_SLACK = 0.02
"""llama.cpp's own tokenizer splits a few texts a little differently. A wrong chat template is much further off."""


class Runner:
    """Times contenders for one section, and saves the section after every run."""

    def __init__(self, section: Section, servers: Servers, prompt_tokens: dict[Prompt, int], out: Path) -> None:
        self.section = section
        self.servers = servers
        self._prompt_tokens = prompt_tokens
        self._out = out
        self._started = time.monotonic()

    def run(
        self, contender: Contender, round_: int, prompts: list[Prompt], *, max_tokens: int, concurrency: int = 1
    ) -> None:
        """Adds to the contender's run of this round. A peer that fails is noted, and the section goes on."""
        try:
            with self.servers.running(contender.launch) as server:
                if contender.policy:
                    _set_policy(server, contender.policy)
                options = RequestOptions("", max_tokens, contender.temperature, timeout_s=_TIMEOUT_S)
                if contender.temperature:
                    options = replace(options, seed=1000 * round_)
                timed, other_cores = asyncio.run(_drive(server, prompts, options, concurrency))
        except BenchError as error:
            if not contender.peer:
                raise
            self._record_problem(f"{contender.name} failed: {error}")
            return
        shares = [result.prompt_tokens / self._prompt_tokens[result.prompt] for result in timed.results]
        if any(abs(share - 1) > _TOKENIZER_SLACK for share in shares):
            self._record_problem(f"{contender.name} counted other prompt tokens than the chat template gives")
        replies = [*map(_reply, timed.results)]
        run = Run(
            contender=contender.name,
            peer=contender.peer,
            round=round_,
            concurrency=concurrency,
            duration_s=timed.duration_s,
            replies=replies,
            other_cores=other_cores,
        )
        self.section.add(run)
        self.save()
        stage = "screening" if round_ == SCREENING else f"round {round_ + 1}"
        self._log(
            f"{stage:9} {contender.name:34} {concurrency:2} at once:"
            f" {run.throughput:6.1f} tok/s overall, {run.decode_rate:5.1f} decoding, first token {run.ttft_s:.2f} s"
            + (f"; DISTURBED: other processes took {other_cores:.1f} cores" if run.disturbed else "")
        )

    def measure_bandwidth(self) -> None:
        self.servers.make_room(2 * GIB)
        self.section.bandwidths.append(machine.bandwidth())

    def save(self) -> None:
        self.section.minutes = (time.monotonic() - self._started) / 60
        self.section.save(self._out)

    def _record_problem(self, problem: str) -> None:
        if problem not in self.section.problems:
            self.section.problems.append(problem)
        self._log(f"PROBLEM: {problem}")

    def _log(self, text: str) -> None:
        print(f"{self.section.name} {(time.monotonic() - self._started) / 60:4.1f} min  {text}", file=sys.stderr)


def _set_policy(server: Server, policy: Policy) -> None:
    with grpc.insecure_channel(server.control) as channel:
        metadata = (("authorization", f"Bearer {CONTROL_TOKEN}"),)
        ControlStub(channel).SetPolicy(pb.Policy(mode=policy.mode, k=policy.k), metadata=metadata, timeout=60)


async def _drive(
    server: Server, prompts: list[Prompt], options: RequestOptions, concurrency: int
) -> tuple[LoadRun, float]:
    """Warms the server up and times the prompts. Returns the run, and the cores that other processes used."""
    async with Client(server.url) as client:
        options = replace(options, model=await client.first_model())
        # At a new load, a server has kernels to set up and KV pages to touch. After that it needs only to be woken.
        warm = concurrency in server.warmed_at
        count = 1 if warm else concurrency
        tokens = 2 if warm else 6
        await closed_loop(client, [_WARM_UP] * count, replace(options, max_tokens=tokens), count)
        server.warmed_at.add(concurrency)
        before = server.others_cpu_s()
        timed = await closed_loop(client, prompts, options, concurrency)
        other_cores = server.other_cores_since(before, timed.duration_s)
    for result in timed.results:
        if result.error:
            raise BenchError(f"{result.error}; see {server.log}")
    return timed, other_cores


def _reply(result: RequestResult) -> Reply:
    first_token_at = result.first_token_at or result.ended_at
    last_token_at = result.last_token_at or result.ended_at
    return Reply(
        group=result.prompt.group,
        prompt_tokens=result.prompt_tokens,
        output_tokens=result.output_tokens,
        ttft_s=first_token_at - result.sent_at,
        decode_s=last_token_at - first_token_at,
        text=result.text,
    )
