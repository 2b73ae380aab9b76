"""Describes the GPU that kernels are tuned for, and launches them on it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specfleet_engine.kernels.cuda.graphs import Body, capture_graphs
from specfleet_engine.kernels.cuda.layout import GraphShape


@dataclass(frozen=True)
class DeviceInfo:
    """The properties of a GPU that decide tile sizes and instructions. All work on it goes through this class.

    So a subclass can stand in for a GPU, or time one.
    """

    device: torch.device
    capability: int
    """The compute capability: 90 for sm_90."""
    processors: int
    """The number of streaming multiprocessors."""
    shared_bytes: int
    """The most shared memory that one block may use."""

    @classmethod
    def of(cls, device: torch.device) -> "DeviceInfo":
        """Reads a GPU's properties. A CPU stands for Triton's interpreter, which gets plain code and few blocks."""
        if device.type != "cuda":
            return cls(device, capability=80, processors=4, shared_bytes=99 << 10)
        gpu = torch.cuda.get_device_properties(device)
        limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        return cls(device, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, limits["max_shared_mem"])

    @property
    def overlaps_kernels(self) -> bool:
        """Whether it has programmatic dependent launch, by which a kernel starts before the previous one ends."""
        return self.capability >= 90

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
        """Launches a kernel. One that takes `OVERLAP` must call `wait_for_previous` before it uses data."""
        if "OVERLAP" in kernel.arg_names:
            constants["OVERLAP"] = self.overlaps_kernels
            constants["launch_pdl"] = self.overlaps_kernels
        self.run(kernel, grid, args, constants)

    def run(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], constants: dict[str, object]) -> None:
        """Hands a launch to Triton. A subclass may record it instead."""
        kernel[grid](*args, **constants)

    def gemm(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        """Has cuBLAS write `x @ weight.T` to `out`, which is float32."""
        if x.is_cuda and x.dtype != torch.float32:
            torch.mm(x, weight.T, out_dtype=torch.float32, out=out)
        else:
            torch.mm(x.float(), weight.T.float(), out=out)

    def capture(
        self, body: Callable[[GraphShape], None], shapes: list[GraphShape], metadata: torch.Tensor, keep_alive: object
    ) -> list[Body]:
        """Returns a function for each shape, which repeats the body's launches on the batch that is then in `metadata`.

        See `capture_graphs`.
        """
        bodies: list[Body] = [partial(body, shape) for shape in shapes]
        return capture_graphs(bodies, keep_alive) if self.device.type == "cuda" else bodies

    def synchronize(self, event: torch.cuda.Event | None = None) -> None:
        """Waits for an event, or for all that has been launched. Other threads run meanwhile."""
        if self.device.type == "cuda":
            (event or torch.cuda.current_stream()).synchronize()


@triton.jit
def launch_dependents(OVERLAP: tl.constexpr) -> None:
    """Lets the next kernel start early."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    """Waits for the previous kernel. Before this, a kernel may read only weights and metadata, and write nothing."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def load_sum(parts: tl.tensor, live: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """Loads the result of a split-K matrix product, by adding up its partial sums in float32."""
    total = tl.load(parts, live, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * stride, live, 0.0)
    return total
