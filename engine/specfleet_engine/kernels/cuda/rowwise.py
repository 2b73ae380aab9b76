"""The kernels that treat each row alone."""

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.device_info import DeviceInfo, start_next, summed, wait
from specfleet_engine.kernels.cuda.layout import ROW

_BLOCK = 1024


def gather(
    device_info: DeviceInfo, forward_batch: torch.Tensor, field: int, source: torch.Tensor, rows: int
) -> torch.Tensor:
    """The rows of `source` that a field of the plan names."""
    width = source.shape[1]
    y = device_info.empty(rows, width, dtype=source.dtype)
    device_info.launch(_gather, (rows, triton.cdiv(width, _BLOCK)), forward_batch, source, y, field, width, _BLOCK)
    return y


@triton.jit
def _gather(
    forward_batch: tl.tensor,
    source: tl.tensor,
    y: tl.tensor,
    FIELD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait(OVERLAP)
    start_next(OVERLAP)  # only now: a pass starts here, and the kernel before it may have written the plan
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + tl.load(forward_batch + row * ROW + FIELD) * WIDTH + column, column < WIDTH)
    tl.store(y + row * WIDTH + column, x, column < WIDTH)


def add_norm(
    device_info: DeviceInfo, residual: torch.Tensor, added: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Adds a product, [parts, rows, width], to the residual in place. Gives the sum's RMSNorm."""
    (rows, width), y = residual.shape, torch.empty_like(residual)
    parts, block = 0 if added is None else len(added), triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    device_info.launch(
        _add_norm, (rows,), residual, added, rows * width, weight, y, epsilon, width, parts, block, num_warps=warps
    )
    return y


@triton.jit
def _add_norm(
    residual: tl.tensor,
    added: tl.tensor,
    part_stride: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    column = tl.arange(0, BLOCK)
    at, live = tl.program_id(0) * WIDTH + column, column < WIDTH
    gain = tl.load(weight + column, live)
    wait(OVERLAP)
    x = tl.load(residual + at, live, 0.0).to(tl.float32)
    if PARTS > 0:
        x += summed(added + at, live, part_stride, PARTS)
        tl.store(residual + at, x, live)
    tl.store(y + at, x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + EPSILON) * gain, live)


def norm_heads(device_info: DeviceInfo, parts: torch.Tensor, weights: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Adds up a product, [parts, rows, width]. Gives it with the RMSNorm of each head that has weights."""
    (count, rows, width), (normed, dim), y = parts.shape, weights.shape, torch.empty_like(parts[0])
    sizes = (width, count, normed, dim)
    device_info.launch(_norm_heads, (rows, width // dim), parts, rows * width, weights, y, epsilon, *sizes, num_warps=1)
    return y


@triton.jit
def _norm_heads(
    parts: tl.tensor,
    part_stride: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    NORMED: tl.constexpr,
    DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    column = tl.program_id(1) * DIM + tl.arange(0, DIM)
    at, normed = tl.program_id(0) * WIDTH + column, column < NORMED * DIM
    gain = tl.load(weights + column, normed, 1.0)
    wait(OVERLAP)
    x = summed(parts + at, column < WIDTH, part_stride, PARTS)
    tl.store(y + at, tl.where(normed, x * tl.rsqrt(tl.sum(x * x, 0) / DIM + EPSILON) * gain, x))


def activate(device_info: DeviceInfo, gate_up: torch.Tensor) -> torch.Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    y = device_info.empty(rows, width, dtype=gate_up.dtype)
    device_info.launch(_activate, (rows, triton.cdiv(width, _BLOCK)), gate_up, y, width, _BLOCK)
    return y


@triton.jit
def _activate(
    gate_up: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    start_next(OVERLAP)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait(OVERLAP)
    gate = tl.load(gate_up + 2 * row * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(y + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)
