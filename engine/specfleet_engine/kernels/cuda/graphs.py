"""Captures CUDA graphs."""

import weakref
from collections.abc import Callable

import torch

Body = Callable[[], None]
"""Launches kernels, and reads nothing back."""


class _Graphs:
    """Graphs that share their memory, since only one runs at a time."""

    def __init__(self, keep_alive: object) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        if keep_alive:
            weakref.finalize(self, _reset_graphs, self.graphs, keep_alive)

    def replayer(self, index: int) -> Body:
        return lambda: self.graphs[index].replay()


def capture_graphs(bodies: list[Body], keep_alive: object) -> list[Body]:
    """Captures each body as a graph, and returns the functions that replay them.

    The largest must come first, so that the others reuse its memory. Each is run once before its capture, which
    compiles its kernels. `keep_alive` is the process group whose collectives they hold, if any.
    """
    stream = torch.cuda.Stream()
    memory = torch.cuda.graph_pool_handle()
    captured = _Graphs(keep_alive)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for body in bodies:
            body()
            graph = torch.cuda.CUDAGraph()
            captured.graphs.append(graph)
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                body()
            finally:
                graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    torch.cuda.empty_cache()
    return [captured.replayer(index) for index in range(len(bodies))]


def _reset_graphs(graphs: list[torch.cuda.CUDAGraph], _process_group: object) -> None:
    """Frees the graphs while the argument keeps their process group alive.

    NCCL hangs if its group is destroyed while a graph holds one of its collectives.
    """
    for graph in graphs:
        graph.reset()
