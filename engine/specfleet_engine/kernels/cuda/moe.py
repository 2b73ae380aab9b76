"""A mixture of experts in four launches of fixed shape, so that a graph can hold it.

A pick is one of a row's choices, numbered `row * chosen + place`. Each expert gets a list of its picks, and its blocks
loop over that list. So an expert that no row has chosen is not read.
"""

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.device_info import DeviceInfo, start_next, wait
from specfleet_engine.kernels.cuda.layout import CELL, ROW
from specfleet_engine.kernels.cuda.matmul import Matrix, arguments, tile
from specfleet_engine.kernels.interface import Mixture

_TILE_OUTPUTS, _STAGES, _PICKS = 64, 3, 512


def fused_moe(
    device_info: DeviceInfo, forward_batch: torch.Tensor, x: torch.Tensor, scores: torch.Tensor, mixture: Mixture
) -> torch.Tensor:
    """[chosen, rows, hidden] of float32, whose sum is the output. Padding rows choose nothing, and hold anything."""
    rows, experts, chosen = len(x), mixture.experts, mixture.chosen
    picks, weights = device_info.empty(rows * chosen, dtype=torch.int32), device_info.empty(rows * chosen)
    lists, counts = device_info.empty(experts, rows, dtype=torch.int32), device_info.empty(experts, dtype=torch.int32)
    block = triton.next_power_of_2(experts)
    device_info.launch(
        _route, (rows,), forward_batch, scores, picks, weights, experts, chosen, mixture.normalised, block, num_warps=1
    )
    device_info.launch(_group, (experts,), picks, lists, counts, rows, chosen, _PICKS)

    def multiply(x: torch.Tensor, matrix: Matrix, y: torch.Tensor, gated: bool) -> torch.Tensor:
        usual = triton.next_power_of_2(triton.cdiv(2 * rows * chosen, experts))  # twice an even share
        tile_rows, tile_inputs = (16, 32) if x.dtype == torch.float32 else (min(max(16, usual), 64), 64)
        sizes = (y.shape[-1], x.shape[1], chosen, tile_rows, _TILE_OUTPUTS, tile_inputs, gated)
        grid = (triton.cdiv(y.shape[-1], _TILE_OUTPUTS), experts)
        held = arguments(device_info, matrix, tile_inputs)
        device_info.launch(_expert, grid, x, *held, lists, counts, weights, y, rows, *sizes, num_stages=_STAGES)
        return y

    inner = multiply(x, mixture.gate_up, device_info.empty(rows * chosen, mixture.down.inputs, dtype=x.dtype), True)
    return multiply(inner, mixture.down, device_info.empty(chosen, *x.shape), False)


@triton.jit
def _route(
    forward_batch: tl.tensor,
    scores: tl.tensor,
    picks: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    row, expert = tl.program_id(0), tl.arange(0, BLOCK)
    wait(OVERLAP)
    real = tl.load(forward_batch + row * ROW + CELL) >= 0
    left = tl.load(scores + row * EXPERTS + expert, expert < tl.where(real, EXPERTS, 0), 0.0)
    left = tl.where(expert < EXPERTS, left, float("-inf"))
    probabilities, place = tl.exp(left - tl.max(left, 0)), tl.full((BLOCK,), -1, tl.int32)
    for rank in tl.static_range(CHOSEN):
        best = expert == tl.argmax(left, 0)
        place, left = tl.where(best, rank, place), tl.where(best, float("-inf"), left)
    total = tl.sum(tl.where(place >= 0, probabilities, 0.0) if NORMALISED else probabilities, 0)
    tl.store(picks + row * CHOSEN + place, tl.where(real, expert, -1), place >= 0)
    tl.store(weights + row * CHOSEN + place, probabilities / total, place >= 0)


@triton.jit(do_not_specialize=["rows"])
def _group(
    picks: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start_next(OVERLAP)
    expert, count = tl.program_id(0), 0
    wait(OVERLAP)
    for first in range(0, rows * CHOSEN, BLOCK):
        pick = first + tl.arange(0, BLOCK)
        ours = tl.load(picks + pick, pick < rows * CHOSEN, -1) == expert
        at = count + tl.cumsum(ours.to(tl.int32), 0) - 1
        tl.store(lists + expert * rows + at, pick, ours & (at < rows))  # scores of NaN could overfill it
        count += tl.sum(ours.to(tl.int32), 0)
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
    lists: tl.tensor,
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
    OVERLAP: tl.constexpr,
) -> None:
    """The gated product takes rows and gives picks. The other takes picks, and gives them weighted, as parts."""
    expert, output = tl.program_id(1), tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    line = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + output % OUTPUTS
    wait(OVERLAP)
    count = tl.load(counts + expert)
    for first in range(0, count, TILE_ROWS):
        member = first + tl.arange(0, TILE_ROWS)
        real = member < count
        pick = tl.load(lists + expert * rows + member, real, 0)
        row = pick // CHOSEN if GATED else pick
        total = tile(
            x, row, real, weight, scales, factors, zeros, levels, line, 0,
            KIND, GROUP, RUN, OUTPUTS, INPUTS, INPUTS, TILE_INPUTS, GATED,
        )  # fmt: skip
        if not GATED:
            total *= tl.load(weights + pick, real, 0.0)[None, :]
            pick = pick % CHOSEN * rows + pick // CHOSEN
        tl.store(y + pick[None, :] * OUTPUTS + output[:, None], total, real[None, :] & (output[:, None] < OUTPUTS))
    start_next(OVERLAP)
