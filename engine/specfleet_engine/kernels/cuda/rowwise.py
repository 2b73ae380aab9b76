"""The kernels that work on each row alone: gather, RMSNorm and a gated MLP's activation."""

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.activation import activate, activation_arguments
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, load_sum, wait_for_previous
from specfleet_engine.kernels.cuda.kv_formats import padded_range
from specfleet_engine.kernels.cuda.layout import ROW
from specfleet_engine.kernels.interface import SILU, Activation

_BLOCK = 1024
"""The columns that one block of an elementwise kernel takes."""


def gather(
    device_info: DeviceInfo, metadata: torch.Tensor, field: int, source: torch.Tensor, rows: int
) -> torch.Tensor:
    """Returns [rows, width]: for each row of the batch, the row of `source` that its `field` of the metadata names."""
    width = source.shape[1]
    y = device_info.empty(rows, width, dtype=source.dtype)
    device_info.launch(
        _gather, (rows, triton.cdiv(width, _BLOCK)), metadata, source, y, FIELD=field, WIDTH=width, BLOCK=_BLOCK
    )
    return y


@triton.jit
def _gather(
    metadata: tl.tensor,
    source: tl.tensor,
    y: tl.tensor,
    FIELD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    wait_for_previous(OVERLAP)
    # Only after the wait: a pass starts here, and the previous kernel may have written the metadata.
    launch_dependents(OVERLAP)
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + tl.load(metadata + row * ROW + FIELD) * WIDTH + column, column < WIDTH)
    tl.store(y + row * WIDTH + column, x, column < WIDTH)


def add_norm(
    device_info: DeviceInfo, residual: torch.Tensor, added: torch.Tensor | None, weight: torch.Tensor, epsilon: float
) -> torch.Tensor:
    """Adds the partial sums `added`, of [parts, rows, width], to the residual in place. Returns the sum's RMSNorm."""
    (rows, width) = residual.shape
    y = torch.empty_like(residual)
    parts = 0 if added is None else len(added)
    block = triton.next_power_of_2(width)
    device_info.launch(
        _add_norm,
        (rows,),
        residual,
        added,
        rows * width,
        weight,
        y,
        EPSILON=epsilon,
        WIDTH=width,
        PARTS=parts,
        BLOCK=block,
        num_warps=_warps(block),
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
    launch_dependents(OVERLAP)
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * WIDTH + column
    live = column < WIDTH
    gain = tl.load(weight + column, live)
    wait_for_previous(OVERLAP)
    x = tl.load(residual + at, live, 0.0).to(tl.float32)
    if PARTS > 0:
        x += load_sum(added + at, live, part_stride, PARTS)
        tl.store(residual + at, x, live)
    tl.store(y + at, x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + EPSILON) * gain, live)


def norm_heads(device_info: DeviceInfo, parts: torch.Tensor, weights: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Adds up partial sums of [parts, rows, width], and applies RMSNorm to each head that has a row of `weights`."""
    (count, rows, width) = parts.shape
    (normed, dim) = weights.shape
    y = torch.empty_like(parts[0])
    device_info.launch(
        _norm_heads,
        (rows, width // dim),
        parts,
        rows * width,
        weights,
        y,
        EPSILON=epsilon,
        WIDTH=width,
        PARTS=count,
        NORMED=normed,
        DIM=dim,
        BLOCK=triton.next_power_of_2(dim),
        num_warps=1,
    )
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
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    launch_dependents(OVERLAP)
    dim, in_head = padded_range(DIM, BLOCK)
    column = tl.program_id(1) * DIM + dim
    at = tl.program_id(0) * WIDTH + column
    normed = column < NORMED * DIM
    gain = tl.load(weights + column, normed, 1.0)
    wait_for_previous(OVERLAP)
    x = load_sum(parts + at, in_head, part_stride, PARTS)
    tl.store(y + at, tl.where(normed, x * tl.rsqrt(tl.sum(x * x, 0) / DIM + EPSILON) * gain, x), in_head)


def add_normed(
    device_info: DeviceInfo, residual: torch.Tensor, parts: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> None:
    """Adds up partial sums of [parts, rows, width], and adds their RMSNorm to the residual in place."""
    (rows, width) = residual.shape
    block = triton.next_power_of_2(width)
    sizes = {"WIDTH": width, "PARTS": len(parts), "BLOCK": block, "num_warps": _warps(block)}
    device_info.launch(_add_normed, (rows,), residual, parts, rows * width, weight, EPSILON=epsilon, **sizes)


@triton.jit
def _add_normed(
    residual: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    weight: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    launch_dependents(OVERLAP)
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * WIDTH + column
    live = column < WIDTH
    gain = tl.load(weight + column, live)
    wait_for_previous(OVERLAP)
    x = load_sum(parts + at, live, part_stride, PARTS)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / WIDTH + EPSILON) * gain
    tl.store(residual + at, tl.load(residual + at, live).to(tl.float32) + normed, live)


def norm_qk(
    device_info: DeviceInfo, parts: torch.Tensor, weight: torch.Tensor, epsilon: float, query_width: int
) -> torch.Tensor:
    """Adds up partial sums of [parts, rows, width], and applies one RMSNorm to the queries and one to the keys."""
    (count, rows, width) = parts.shape
    y = torch.empty_like(parts[0])
    block = triton.next_power_of_2(query_width)
    sizes = {"WIDTH": width, "QUERY_WIDTH": query_width, "PARTS": count, "BLOCK": block, "num_warps": _warps(block)}
    device_info.launch(_norm_qk, (rows, 3), parts, rows * width, weight, y, EPSILON=epsilon, **sizes)
    return y


@triton.jit
def _norm_qk(
    parts: tl.tensor,
    part_stride: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    EPSILON: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERY_WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (row, projection): queries, keys, and values, which are only added up."""
    KEY_WIDTH: tl.constexpr = (WIDTH - QUERY_WIDTH) // 2
    launch_dependents(OVERLAP)
    projection = tl.program_id(1)
    width = tl.where(projection == 0, QUERY_WIDTH, KEY_WIDTH)
    live = tl.arange(0, BLOCK) < width
    column = tl.where(projection == 0, 0, QUERY_WIDTH + (projection - 1) * KEY_WIDTH) + tl.arange(0, BLOCK)
    at = tl.program_id(0) * WIDTH + column
    gain = tl.load(weight + column, live & (column < QUERY_WIDTH + KEY_WIDTH), 1.0)
    wait_for_previous(OVERLAP)
    x = load_sum(parts + at, live, part_stride, PARTS)
    scale = tl.where(projection < 2, tl.rsqrt(tl.sum(x * x, 0) / width + EPSILON), 1.0)
    tl.store(y + at, x * scale * gain, live)


def activate_parts(
    device_info: DeviceInfo, parts: torch.Tensor, dtype: torch.dtype, activation: Activation = SILU
) -> torch.Tensor:
    """Returns `activation(gate, up)` as [rows, width], given partial sums of [parts, rows, 2 * width]."""
    (count, rows, both_widths) = parts.shape
    width = both_widths // 2
    y = device_info.empty(rows, width, dtype=dtype)
    sizes = {"WIDTH": width, "PARTS": count, "BLOCK": _BLOCK, **activation_arguments(activation)}
    device_info.launch(_activate, (rows, triton.cdiv(width, _BLOCK)), parts, rows * both_widths, y, **sizes)
    return y


@triton.jit
def _activate(
    parts: tl.tensor,
    part_stride: tl.tensor,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    launch_dependents(OVERLAP)
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP)
    gate = load_sum(parts + 2 * row * WIDTH + column, column < WIDTH, part_stride, PARTS)
    up = load_sum(parts + (2 * row + 1) * WIDTH + column, column < WIDTH, part_stride, PARTS)
    tl.store(y + row * WIDTH + column, activate(gate, up, SLOPE, CUBIC, LIMIT, UP_OFFSET), column < WIDTH)


def _warps(block: int) -> int:
    return min(max(block // 256, 1), 16)
