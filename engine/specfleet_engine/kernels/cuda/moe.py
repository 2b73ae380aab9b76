"""A mixture of experts in four launches of fixed shape, so that a CUDA graph can hold it.

A pick is one of a row's chosen experts, numbered `row * chosen + rank`. Each expert gets a list of its picks, and its
blocks loop over that list. So the weights of an expert that no row chose are not read.
"""

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.activation import activate, activation_arguments
from specfleet_engine.kernels.cuda.device_info import DeviceInfo, launch_dependents, wait_for_previous
from specfleet_engine.kernels.cuda.layout import POOL_SLOT, ROW
from specfleet_engine.kernels.cuda.matmul import matmul_tile, matrix_arguments
from specfleet_engine.kernels.interface import Mixture
from specfleet_engine.kernels.quantised import Compact

_TILE_OUTPUTS = 64
_STAGES = 3
"""The depth of Triton's software pipeline."""
_GROUPING_BLOCK = 512
"""The picks that `_group` scans at a time."""


def fused_moe(
    device_info: DeviceInfo, metadata: torch.Tensor, x: torch.Tensor, scores: torch.Tensor, mixture: Mixture
) -> torch.Tensor:
    """Returns [chosen, rows, hidden] of float32, whose sum over the first axis is the output.

    Padding rows are routed nowhere, and their outputs hold anything.
    """
    rows = len(x)
    experts = mixture.experts
    chosen = mixture.chosen
    picks = device_info.empty(rows * chosen, dtype=torch.int32)
    weights = device_info.empty(rows * chosen)
    pick_lists = device_info.empty(experts, rows, dtype=torch.int32)
    counts = device_info.empty(experts, dtype=torch.int32)
    block = triton.next_power_of_2(experts)
    device_info.launch(
        _route,
        (rows,),
        metadata,
        scores,
        mixture.router_bias,
        picks,
        weights,
        EXPERTS=experts,
        CHOSEN=chosen,
        NORMALISED=mixture.normalised,
        BLOCK=block,
        num_warps=1,
    )
    device_info.launch(_group, (experts,), picks, pick_lists, counts, rows, CHOSEN=chosen, BLOCK=_GROUPING_BLOCK)

    def multiply(x: torch.Tensor, matrix: Compact, y: torch.Tensor, gated: bool) -> torch.Tensor:
        expected_rows = triton.next_power_of_2(triton.cdiv(2 * rows * chosen, experts))  # twice an even share
        is_float32 = x.dtype == torch.float32
        tile_rows = 16 if is_float32 else min(max(16, expected_rows), 64)
        tile_inputs = 32 if is_float32 else 64
        grid = (triton.cdiv(y.shape[-1], _TILE_OUTPUTS), experts)
        device_info.launch(
            _expert,
            grid,
            x,
            **matrix_arguments(device_info, matrix, tile_inputs),
            bias=mixture.gate_up_bias if gated else mixture.down_bias,
            pick_lists=pick_lists,
            counts=counts,
            weights=weights,
            y=y,
            rows=rows,
            OUTPUTS=y.shape[-1],
            INPUTS=x.shape[1],
            CHOSEN=chosen,
            TILE_ROWS=tile_rows,
            TILE_OUTPUTS=_TILE_OUTPUTS,
            TILE_INPUTS=tile_inputs,
            GATED=gated,
            **activation_arguments(mixture.activation),
            num_stages=_STAGES,
        )
        return y

    inner = multiply(
        x, mixture.gate_up, device_info.empty(rows * chosen, mixture.down.inputs, dtype=x.dtype), gated=True
    )
    return multiply(inner, mixture.down, device_info.empty(chosen, *x.shape), gated=False)


@triton.jit
def _route(
    metadata: tl.tensor,
    scores: tl.tensor,
    bias: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes each row's top `CHOSEN` experts to `picks`, and their softmax weights to `weights`."""
    launch_dependents(OVERLAP)
    row = tl.program_id(0)
    expert = tl.arange(0, BLOCK)
    wait_for_previous(OVERLAP)
    real = tl.load(metadata + row * ROW + POOL_SLOT) >= 0
    remaining = tl.load(scores + row * EXPERTS + expert, expert < tl.where(real, EXPERTS, 0), 0.0)
    if bias is not None:
        remaining += tl.load(bias + expert, expert < EXPERTS, 0.0)
    remaining = tl.where(expert < EXPERTS, remaining, float("-inf"))
    probabilities = tl.exp(remaining - tl.max(remaining, 0))
    chosen_rank = tl.full((BLOCK,), -1, tl.int32)
    for rank in tl.static_range(CHOSEN):
        best = expert == tl.argmax(remaining, 0)
        chosen_rank = tl.where(best, rank, chosen_rank)
        remaining = tl.where(best, float("-inf"), remaining)
    total = tl.sum(tl.where(chosen_rank >= 0, probabilities, 0.0) if NORMALISED else probabilities, 0)
    tl.store(picks + row * CHOSEN + chosen_rank, tl.where(real, expert, -1), chosen_rank >= 0)
    tl.store(weights + row * CHOSEN + chosen_rank, probabilities / total, chosen_rank >= 0)


@triton.jit(do_not_specialize=["rows"])
def _group(
    picks: tl.tensor,
    pick_lists: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Lists the picks of each expert."""
    launch_dependents(OVERLAP)
    expert = tl.program_id(0)
    count = 0
    wait_for_previous(OVERLAP)
    for first in range(0, rows * CHOSEN, BLOCK):
        pick = first + tl.arange(0, BLOCK)
        is_ours = tl.load(picks + pick, pick < rows * CHOSEN, -1) == expert
        at = count + tl.cumsum(is_ours.to(tl.int32), 0) - 1
        tl.store(pick_lists + expert * rows + at, pick, is_ours & (at < rows))  # scores of NaN could overfill it
        count += tl.sum(is_ours.to(tl.int32), 0)
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit(do_not_specialize=["rows"])
def _expert(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    bias: tl.tensor,
    pick_lists: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One projection of every expert. The grid is (tile of outputs, expert).

    The gated projection reads rows and writes picks. The down projection reads picks, and writes each one, weighted, to
    the part that its rank names.
    """
    expert = tl.program_id(1)
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    channel = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + output % OUTPUTS
    wait_for_previous(OVERLAP)
    count = tl.load(counts + expert)
    for first in range(0, count, TILE_ROWS):
        member = first + tl.arange(0, TILE_ROWS)
        real = member < count
        pick = tl.load(pick_lists + expert * rows + member, real, 0)
        row = pick // CHOSEN if GATED else pick
        total, up = matmul_tile(
            x, row, real, weight, scales, factors, zeros, levels, channel, 0,
            KIND, GROUP, RUN, OUTPUTS, INPUTS, INPUTS, TILE_INPUTS, GATED,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + channel)[:, None]
            if GATED:
                up += tl.load(bias + OUTPUTS + channel)[:, None]
        if GATED:
            total = activate(total, up, SLOPE, CUBIC, LIMIT, UP_OFFSET)
        else:
            total *= tl.load(weights + pick, real, 0.0)[None, :]
            pick = pick % CHOSEN * rows + pick // CHOSEN
        tl.store(y + pick[None, :] * OUTPUTS + output[:, None], total, real[None, :] & (output[:, None] < OUTPUTS))
    launch_dependents(OVERLAP)
