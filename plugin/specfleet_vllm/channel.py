"""Carries the policy from the API server's process to the scheduler's, and the scheduler's counts back."""

import mmap
import os
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from specfleet_store.savings import SOURCES, Totals
from specfleet_vllm.policy import K_LIMIT, Mode, Policy

_PATH_ENV = "SPECFLEET_VLLM_CHANNEL"
_MODES = tuple(Mode)
_POLICY = struct.Struct("BB??4x")
_STATS = struct.Struct(f"{5 + K_LIMIT}d")
_SAVINGS = struct.Struct(f"{2 + 2 * len(SOURCES)}d")
_SAVINGS_AT = _POLICY.size + _STATS.size
_SIZE = _SAVINGS_AT + _SAVINGS.size
_UNKNOWN = -1.0


@dataclass
class Stats:
    """The scheduler's totals since it started. `specfleet_api/metrics.py` defines each."""

    trials: float = 0
    hits: float = 0
    decode_s: float = 0
    plain_s: float = 0
    level_cost: float | None = None
    trials_per_position: list[float] = field(default_factory=lambda: [0.0] * K_LIMIT)
    draft_kv_share: float | None = None
    savings: Totals = field(default_factory=Totals)


class Channel:
    """A small file that both processes map into memory, so that a step makes no system call for it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._memory = mmap.mmap(file.fileno(), _SIZE)

    @classmethod
    def create(cls, policy: Policy) -> "Channel":
        """Makes the channel that child processes will `open`. It lasts as long as the returned object."""
        file = tempfile.NamedTemporaryFile(prefix="specfleet-vllm-")  # noqa: SIM115
        file.truncate(_SIZE)
        os.environ[_PATH_ENV] = file.name
        channel = cls(file)
        channel.write_policy(policy)
        channel.write_stats(Stats())
        return channel

    @classmethod
    def open(cls) -> "Channel":
        if _PATH_ENV not in os.environ:
            raise RuntimeError("start vLLM with `python3 -m specfleet_vllm` in place of `vllm serve`")
        return cls(Path(os.environ[_PATH_ENV]).open("r+b"))

    def write_policy(self, policy: Policy) -> None:
        # Packing in place would clear the bytes first, and the other process could see that.
        self._memory[: _POLICY.size] = _POLICY.pack(_MODES.index(policy.mode), policy.k, policy.probe, policy.lookup)

    def read_policy(self) -> Policy:
        mode, k, probe, lookup = _POLICY.unpack(self._memory[: _POLICY.size])
        return Policy(_MODES[mode], k, probe, lookup)

    def write_stats(self, stats: Stats) -> None:
        level_cost = _UNKNOWN if stats.level_cost is None else stats.level_cost
        totals = (stats.trials, stats.hits, stats.decode_s, stats.plain_s)
        self._memory[_POLICY.size : _SAVINGS_AT] = _STATS.pack(*totals, level_cost, *stats.trials_per_position)
        kv_share = _UNKNOWN if stats.draft_kv_share is None else stats.draft_kv_share
        savings = stats.savings
        self._memory[_SAVINGS_AT:] = _SAVINGS.pack(kv_share, savings.busy_s, *savings.saved_s, *savings.spent_s)

    def read_stats(self) -> Stats:
        trials, hits, decode_s, plain_s, level_cost, *per_position = _STATS.unpack_from(self._memory, _POLICY.size)
        kv_share, busy_s, *by_source = _SAVINGS.unpack(self._memory[_SAVINGS_AT:])
        return Stats(
            trials=trials,
            hits=hits,
            decode_s=decode_s,
            plain_s=plain_s,
            level_cost=None if level_cost == _UNKNOWN else level_cost,
            trials_per_position=per_position,
            draft_kv_share=None if kv_share == _UNKNOWN else kv_share,
            savings=Totals(busy_s, saved_s=by_source[: len(SOURCES)], spent_s=by_source[len(SOURCES) :]),
        )
