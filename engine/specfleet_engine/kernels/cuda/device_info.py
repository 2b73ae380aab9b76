"""The GPU that kernels are shaped for and launched on."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class DeviceInfo:
    device: torch.device
    capability: int
    """90 for sm_90."""
    processors: int
    shared_bytes: int
    """The most that one block may use."""

    @classmethod
    def of(cls, device: torch.device) -> "DeviceInfo":
        """A CPU stands for Triton's interpreter, which gets the plainest code and few blocks."""
        if device.type != "cuda":
            return cls(device, 80, 4, 99 << 10)
        gpu = torch.cuda.get_device_properties(device)
        limits = triton.runtime.driver.active.utils.get_device_properties(torch.cuda.current_device())
        return cls(device, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, limits["max_shared_mem"])

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **constants: object) -> None:
        """A kernel that takes `OVERLAP` may start before the last has ended, so it must `wait` before it uses data."""
        if "OVERLAP" in kernel.arg_names:
            constants["OVERLAP"] = constants["launch_pdl"] = self.capability >= 90
        self.run(kernel, grid, args, constants)

    def run(self, kernel: Any, grid: tuple[int, ...], args: tuple[object, ...], constants: dict[str, object]) -> None:
        kernel[grid](*args, **constants)


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait(OVERLAP: tl.constexpr) -> None:
    """Until this returns, a kernel may read only weights and the plan, and may write nothing."""
    if OVERLAP:
        gdc_wait()


@triton.jit
def summed(parts: tl.tensor, live: tl.tensor, stride: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    """A product comes in parts, each over a stretch of its inputs. Whoever reads it adds them up."""
    total = tl.load(parts, live, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * stride, live, 0.0)
    return total
