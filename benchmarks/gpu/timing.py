"""Timers for work on a GPU. On a CPU they time Triton's interpreter, which only shows that the benchmark runs."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch

from specfleet_engine.kernels.cuda.device_info import DeviceInfo


@dataclass(frozen=True)
class Bench:
    """The device under test, and its memory bandwidth."""

    device_info: DeviceInfo
    bytes_per_s: float
    """The best rate at which a large torch sum reads memory."""
    dry: bool

    @classmethod
    def on(cls, device: torch.device) -> "Bench":
        dry = device.type == "cpu"
        x = torch.rand(1 << (10 if dry else 30), device=device)
        return cls(DeviceInfo.of(device), x.nbytes / min(graph_replay_s(x.sum, device) for _ in range(3)), dry)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.dry else torch.bfloat16

    def bandwidth_share(self, size_bytes: int, seconds: float) -> str:
        """The rate of reading `size_bytes` in `seconds`, as a percentage of the bandwidth."""
        return f"{size_bytes / self.bytes_per_s / seconds:.0%}"


def graph_replay_s(work: Callable[[], object], device: torch.device) -> float:
    """Captures `work` as a CUDA graph, and returns the median seconds of a replay on the GPU."""
    if device.type == "cpu":
        return wall_s(work, 1)
    work()
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in pairwise(events[1:])) / 1000


def wall_s(work: Callable[[], object], rounds: int) -> float:
    """The median seconds on the wall clock. The work must wait for the GPU itself."""
    seconds = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def show(*cells: object) -> None:
    """Prints one row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    show(*columns)
    print("|---" * len(columns) + "|")
