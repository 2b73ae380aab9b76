"""What an endpoint adds to a first chunk, beside a gateway, in front of a stand-in engine.

Each request through a front end is paired with a direct one, and the two take turns at going first. Each front end
is measured alone, and then in rotation with the others, which leaves it nothing in the processor's caches.
"""

import contextlib
import subprocess
import tarfile
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.figures import markdown_table, spread
from benchmarks.path.stand_in import GATEWAY_TOKEN
from benchmarks.path.support import PORTS, SPECFLEET, Server, chat, server, session
from specfleet_api.endpoint_config import DeploymentConfig, EndpointConfig, TenantConfig, key_digest
from specfleet_api.resource import RuntimeName

PAIRS = 300
_KEY = "the-tenant's-key"
_PROMPT = [{"role": "user", "content": "word " * 400}]
_SOURCE_ROOTS = ("api", "cli", "gateway")


async def run(folder: Path, rounds: int, baseline: str = "") -> None:
    """`baseline` is a commit whose gateway is measured too."""
    async with session() as http, contextlib.AsyncExitStack() as stack:
        http.headers["authorization"] = f"Bearer {_KEY}"
        engine = await stack.enter_async_context(server(folder, http, "-m", "benchmarks.path.stand_in"))
        engine_http = engine.url.removeprefix("http://")
        commands = {
            "Gateway": (*SPECFLEET, "gateway", *PORTS, f"--engine={engine.grpc}"),
            "Endpoint": _endpoint(folder, RuntimeName.SPECFLEET, engine.grpc),
            "Gateway, as for vLLM": (*SPECFLEET, "gateway", *PORTS, "--runtime=vllm", f"--engine={engine_http}"),
            "Endpoint, as for vLLM": _endpoint(folder, RuntimeName.VLLM, engine_http),
        }
        if baseline:
            commands[f"Gateway of {baseline}"] = (*_at(baseline, folder), "gateway", *PORTS, f"--engine={engine.grpc}")
        fronts = {name: await stack.enter_async_context(server(folder, http, *each)) for name, each in commands.items()}
        alone_ms: dict[str, list[float]] = {name: [] for name in fronts}
        rotated_ms: dict[str, list[float]] = {name: [] for name in fronts}
        for _ in range(rounds):
            for name, front in fronts.items():
                alone_ms[name].append(1e3 * (await _added_s(http, engine, {name: front}))[name])
            for name, delay_s in (await _added_s(http, engine, fronts)).items():
                rotated_ms[name].append(1e3 * delay_s)
    print(f"Milliseconds added to a first chunk, at the median of {PAIRS} pairs")
    rows = [(name, spread(alone_ms[name]), spread(rotated_ms[name])) for name in fronts]
    print(markdown_table(("Front end", "Alone", "In rotation"), rows))


async def _added_s(http: aiohttp.ClientSession, engine: Server, fronts: dict[str, Server]) -> dict[str, float]:
    differences: dict[str, list[float]] = {name: [] for name in fronts}
    for number in range(PAIRS):
        for name, front in fronts.items():
            order = (engine, front) if number % 2 else (front, engine)
            first_s = {each: (await chat(http, each.url, _PROMPT, max_tokens=1, seed=0)).first_s for each in order}
            differences[name].append(first_s[front] - first_s[engine])
    return {name: median(values) for name, values in differences.items()}


def _endpoint(folder: Path, runtime: RuntimeName, address: str) -> tuple[str, ...]:
    """Returns the command of an endpoint with two tenants, of which the caller has a rate that it does not reach."""
    config = EndpointConfig(
        deployments=(DeploymentConfig(name="chat", runtime=runtime, engines=(address,), gateway_token=GATEWAY_TOKEN),),
        tenants=(
            TenantConfig(name="a", key_digests=(key_digest(_KEY),), tokens_per_minute=10**9),
            TenantConfig(name="b"),
        ),
    )
    path = folder / f"{runtime.label}.json"
    path.write_text(config.to_text())
    return (*SPECFLEET, "endpoint", f"--config={path}", "--port=0", "--admin-port=0")


def _at(commit: str, folder: Path) -> tuple[str, ...]:
    """Returns Python's arguments for the `specfleet` of another commit."""
    archive = folder / "source.tar"
    subprocess.run(["git", "archive", f"--output={archive}", commit, *_SOURCE_ROOTS], check=True)
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    roots = [str(folder / root) for root in _SOURCE_ROOTS]
    return "-c", f"import sys; sys.path[:0] = {roots!r}; from specfleet_cli.main import app; app()"
