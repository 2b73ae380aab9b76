"""Captures CUDA graphs, at once or a few at a time."""

import gc
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

import torch

from specfleet_engine.kernels.cuda.streams import release_stream, take_stream

Body = Callable[[], None]
"""Launches kernels, and reads nothing back."""


class PendingCaptures:
    """The captures that `deferred_captures` has put off. No graph may be replayed until all are done."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tasks: deque[Callable[[], None]] = deque()

    def add(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)

    def run(self, budget_s: float = math.inf) -> bool:
        """Captures at least one graph, and more until `budget_s` has passed. Returns whether all are done."""
        deadline = self._clock() + budget_s
        while self._tasks:
            self._tasks.popleft()()
            if self._clock() >= deadline:
                break
        return not self._tasks


_deferred: ContextVar[PendingCaptures | None] = ContextVar("deferred_captures", default=None)


@contextmanager
def deferred_captures() -> Iterator[PendingCaptures]:
    """Has this thread's calls of `capture_graphs` return at once, and leave their work to the caller."""
    pending = PendingCaptures()
    token = _deferred.set(pending)
    try:
        yield pending
    finally:
        _deferred.reset(token)


def capture_graphs(bodies: list[Body], keep_alive: object) -> list[Body]:
    """Captures each body as a graph, and returns the functions that replay them.

    The largest must come first, so that the others reuse its memory. `keep_alive` is the process group whose
    collectives they hold, if any.
    """
    deferred = _deferred.get()
    pending = deferred or PendingCaptures()
    graphs = _Graphs(keep_alive)
    for body in bodies:
        pending.add(partial(graphs.capture, body))
    pending.add(torch.cuda.empty_cache)
    if not deferred:
        pending.run()
    return [partial(graphs.replay, index) for index in range(len(bodies))]


class _Graphs:
    """Graphs that share their memory, since only one runs at a time. They share a stream, and are freed together."""

    def __init__(self, keep_alive: object) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = take_stream()
        weakref.finalize(self, _free_graphs, self._graphs, self._stream, keep_alive).atexit = bool(keep_alive)

    def capture(self, body: Body) -> None:
        """Adds a graph. The body is run once first, which compiles its kernels and sets up cuBLAS and NCCL."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            body()
            graph = torch.cuda.CUDAGraph()
            self._graphs.append(graph)
            with _no_cycle_collection():
                graph.capture_begin(self._memory, capture_error_mode="thread_local")
                try:
                    body()
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

    def replay(self, index: int) -> None:
        self._graphs[index].replay()


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Holds off the cycle collector. It might destroy another model's graphs, which a capturing thread may not do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _free_graphs(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream, _process_group: object) -> None:
    """Frees the graphs, and only then their stream, while the last argument keeps their process group alive.

    NCCL hangs if its group is destroyed while a graph holds one of its collectives.
    """
    for graph in graphs:
        graph.reset()
    release_stream(stream)
