"""Two devices for the cuda back end that account for their time: a real GPU, and a stand-in with given costs."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.host import language
from specfleet_api.settings import EngineSettings
from specfleet_engine.kernels.cuda.backend import CudaKernels
from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.graphs import Body
from specfleet_engine.kernels.cuda.layout import HEADER, ITEM, ROW, GraphShape
from specfleet_engine.kernels.cuda.sampling import RECORD
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.util.arrays import Ints

_sched_yield = ctypes.CDLL(None).sched_yield
_TIMED_KERNELS = {"_multiply", "_find_cutoff", "_chunk_top_k", "_merge_top_k"}


@dataclass
class Ledger:
    """Running totals."""

    timing: bool = False
    """Whether a real GPU records its events. It must not while graphs are captured."""
    batches: int = 0
    """How many sets of prompts have been made."""
    busy_s: float = 0
    """The device was at work."""
    away_s: float = 0
    """The step's thread waited for the device, or did the benchmark's own work."""


@dataclass(frozen=True)
class MeteredDevice(DeviceInfo):
    ledger: Ledger = field(default_factory=Ledger)

    def make_kernels(self, settings: EngineSettings, _device: torch.device, configs: list[ModelConfig]) -> CudaKernels:
        """Implements `MakeKernels`."""
        vocabulary = max(config.logits for config in configs)
        return CudaKernels(self, settings.max_tokens, vocabulary, settings.max_sequences)


@dataclass(frozen=True)
class TimedGpu(MeteredDevice):
    """A real GPU, with an event before and after each graph, each product of logits and each kernel of the sampler.

    Copies and the moves of accepted nodes count as idle time, so the share that it reports as busy is a little low.
    """

    _recorded: list[torch.cuda.Event] = field(default_factory=list)
    _spare: list[torch.cuda.Event] = field(default_factory=list)

    def run(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], constants: dict[str, object]) -> None:
        launch = partial(super().run, kernel, grid, args, constants)
        self._timed(launch) if kernel.__name__ in _TIMED_KERNELS else launch()

    def gemm(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        self._timed(partial(super().gemm, x, weight, out))

    def capture(
        self, body: Callable[[GraphShape], None], shapes: list[GraphShape], metadata: torch.Tensor, keep_alive: object
    ) -> list[Body]:
        return [partial(self._timed, replay) for replay in super().capture(body, shapes, metadata, keep_alive)]

    def synchronize(self, event: torch.cuda.Event | None = None) -> None:
        began = time.perf_counter()
        while len(self._recorded) > 2 and self._recorded[1].query():  # now, since the GPU has work meanwhile
            self.ledger.busy_s += self._recorded[0].elapsed_time(self._recorded[1]) / 1000
            self._spare.extend(self._recorded[:2])
            del self._recorded[:2]
        super().synchronize(event)
        self.ledger.away_s += time.perf_counter() - began

    def _timed(self, work: Body) -> None:
        self._record()
        work()
        self._record()

    def _record(self) -> None:
        if self.ledger.timing:
            began = time.perf_counter()
            self._recorded.append(self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True))
            self._recorded[-1].record()
            self.ledger.away_s += time.perf_counter() - began


class PassCosts(NamedTuple):
    """seconds = max(weights_s, rows * row_s) + keys * key_s"""

    weights_s: float
    row_s: float
    key_s: float


H100_8B = PassCosts(6e-3, 15e9 / 600e12, 131072 / 2.7e12)
H100_1B_INT8 = PassCosts(1e-3, 2.5e9 / 400e12, 32768 / 2.7e12)


@dataclass
class _Queue:
    """The state of a stand-in's stream."""

    free_at: float = 0
    models: int = 0
    is_target: bool = True
    rows: Ints = field(default_factory=lambda: np.zeros((0, ROW.value), np.int64))
    """The last pass's rows in the batch metadata."""


@dataclass(frozen=True)
class StandIn(MeteredDevice):
    """Runs no model. A pass takes the time that its costs give, on the real clock, and samples from `language`.

    Launches and copies cost the host nothing here, so its times are lower bounds.
    """

    costs: tuple[PassCosts, ...] = (H100_8B, H100_1B_INT8)
    """For each model, in the order in which they are compiled."""
    _queue: _Queue = field(default_factory=_Queue)

    @classmethod
    def h100(cls) -> "StandIn":
        return cls(torch.device("cpu"), capability=90, processors=132, shared_bytes=227 << 10)

    def run(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], constants: dict[str, Any]) -> None:
        began = time.perf_counter()
        if kernel.__name__ == "_merge_top_k":
            scored = self._queue.rows[self._queue.rows[: grid[0], -1]]
            records = _records(args[3])
            language.sample(
                scored[:, 0], scored[:, 1], records, is_target=self._queue.is_target, seed=self.ledger.batches
            )
        elif kernel.__name__ == "_branch" and constants["beam"]:
            tokens = language.branch(
                _records(args[1]), _records(args[2]), grid[0], constants["beam"], constants["level"]
            )
            _rows(args[0].numpy(), len(tokens))[:, 0] = tokens
        self.ledger.away_s += time.perf_counter() - began

    def gemm(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        pass

    def capture(
        self, body: Callable[[GraphShape], None], shapes: list[GraphShape], metadata: torch.Tensor, keep_alive: object
    ) -> list[Body]:
        model = self._queue.models
        self._queue.models += 1
        return [partial(self._replay, model, shape.rows, metadata.numpy()) for shape in shapes]

    def synchronize(self, event: torch.cuda.Event | None = None) -> None:
        began = time.perf_counter()
        # Like CUDA's own wait, this spins and lets other threads have the GIL. A core that slept would wake up cold.
        while time.perf_counter() < self._queue.free_at:
            _sched_yield()
        self.ledger.away_s += time.perf_counter() - began

    def _replay(self, model: int, rows: int, metadata: Ints) -> None:
        began = time.perf_counter()
        count, offset = metadata[:2].tolist()
        items = metadata[offset : offset + count * ITEM.value].reshape(count, ITEM.value)
        # A slice's tiles share their keys in the GPU's cache, so each page table counts once, at its longest.
        keys = np.maximum.reduceat(items[:, 4], np.diff(items[:, 2], prepend=-1).nonzero()[0]).sum()
        costs = self.costs[model]
        seconds = max(costs.weights_s, rows * costs.row_s) + int(keys) * costs.key_s
        self._queue.free_at = max(self._queue.free_at, began) + seconds
        self._queue.is_target = model == 0
        self._queue.rows = _rows(metadata, rows)
        self.ledger.busy_s += seconds
        self.ledger.away_s += time.perf_counter() - began


def _rows(metadata: Ints, count: int) -> Ints:
    return metadata[HEADER.value : HEADER.value + count * ROW.value].reshape(count, ROW.value)


def _records(buffer: torch.Tensor) -> Ints:
    return buffer.numpy().reshape(-1, RECORD.value)
