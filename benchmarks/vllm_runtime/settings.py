"""The ways to run vLLM that are compared, and the command that starts each."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

from benchmarks.compare.servers import PORT, Launch

BLOCK_TOKENS = 32
"""The size of a KV block, which is what the prefix cache shares. The CPU's default of 128 is longer than a prompt."""
CONTEXT_TOKENS = 1024
_PLUGIN_ROOT = Path(__file__).parents[2] / "plugin"


class Draft(StrEnum):
    NONE = "none"
    RANDOM = "random"
    GOOD = "good"


@dataclass(frozen=True)
class Setting:
    """One way to run vLLM: stock, or with our plugin."""

    draft: Draft = Draft.NONE
    k: int = 0
    """Stock vLLM's fixed K."""
    table: tuple[tuple[int, int, int], ...] = ()
    """Stock vLLM's table of K by batch size, as (fewest requests, most requests, K)."""
    ours: bool = False

    @property
    def name(self) -> str:
        """Tells apart the settings that share a draft."""
        if self.ours:
            return "specfleet"
        if self.table:
            return "K by batch size"
        return f"K = {self.k}" if self.k else "plain"


PLAIN = Setting()
OURS = Setting(ours=True).name


def table_of(best_ks: Mapping[int, int]) -> Setting:
    """Returns stock vLLM with these Ks by load. Rows meet at the geometric midpoint between two loads."""
    loads = sorted(best_ks)
    midpoints = [math.isqrt(lower * upper) for lower, upper in pairwise(loads)]
    starts = [1, *(midpoint + 1 for midpoint in midpoints)]
    ends = [*midpoints, loads[-1]]  # vLLM carries the last K on to larger batches
    rows = tuple((start, end, best_ks[load]) for start, end, load in zip(starts, ends, loads, strict=True))
    return Setting(Draft.GOOD, table=rows)


def plugin_digest(root: Path = _PLUGIN_ROOT) -> str:
    """Returns a digest of the plugin's source."""
    source = b"".join(path.read_bytes() for path in sorted(root.rglob("*.py")))
    return hashlib.sha256(source).hexdigest()[:12]


def bound_threads(cpus: Sequence[int]) -> dict[str, str]:
    """Returns the variables that bind a thread to each CPU, for a model that runs in the engine's own process.

    vLLM sets the like only for a worker process. Beside one, the engine spins on the same cores, and the two
    servers no longer fit in memory.
    """
    places = ",".join(map(str, cpus))
    return {
        "OMP_NUM_THREADS": str(len(cpus)),
        "OMP_WAIT_POLICY": "ACTIVE",
        "KMP_AFFINITY": f"granularity=fine,norespect,proclist=[{places}],explicit",
        "KMP_BLOCKTIME": "5",
        "KMP_TPAUSE": "0",
    }


@dataclass(frozen=True)
class Launcher:
    """Builds the commands. Every server gets the same flags and variables, but for those of speculation."""

    python: Path
    variables: dict[str, str]
    target: Path
    drafts: Mapping[Draft, Path]
    dtype: str
    kv_bytes: int
    max_k: int
    """The largest K that our plugin may choose."""

    def launch(self, setting: Setting) -> Launch:
        program = ["specfleet_vllm"] if setting.ours else ["vllm.entrypoints.openai.api_server", "--model"]
        command = [str(self.python), "-m", *program, str(self.target), "--host", "127.0.0.1", "--port", PORT]
        command += ["--dtype", self.dtype, "--max-model-len", str(CONTEXT_TOKENS), "--generation-config", "vllm"]
        command += ["--enforce-eager", "--enable-prefix-caching", "--block-size", str(BLOCK_TOKENS)]
        command += ["--kv-cache-memory-bytes", str(self.kv_bytes)]
        if setting.draft != Draft.NONE:
            command += ["--speculative-config", json.dumps(self._speculation(setting))]
        variables = self.variables | {"PYTHONPATH": str(_PLUGIN_ROOT) if setting.ours else ""}
        # The caller decides which two servers live, so no memory is claimed that would end one of them.
        return Launch(f"{setting.name}, draft {setting.draft}", tuple(command), memory_bytes=0, env=variables)

    def _speculation(self, setting: Setting) -> dict[str, object]:
        config: dict[str, object] = {"model": str(self.drafts[setting.draft])}
        if setting.ours:
            return config | {"num_speculative_tokens": self.max_k}
        config |= {"method": "draft_model", "num_speculative_tokens": setting.k}
        if setting.table:
            config["num_speculative_tokens"] = max(1, *(k for _, _, k in setting.table))
            config["num_speculative_tokens_per_batch_size"] = setting.table
        return config
