"""`kernels/sampling.py` on the GPU, and the choice of a draft's next level.

Each row's result is a record of 64-bit words: its tokens, their chances, which choice of the level before it was, the
chance of the path to it, and its mask.
"""

import torch
import triton
import triton.language as tl

from specfleet_engine.kernels.cuda.device_info import DeviceInfo
from specfleet_engine.kernels.cuda.layout import MASK, ROW, TOKEN

WIDEST = tl.constexpr(4)
CHANCES, PICK, PATH, LINEAGE, RECORD = (tl.constexpr(word) for word in (4, 8, 9, 10, 12))
DRAW = tl.constexpr(4)
"""A `Draw` takes this many words."""
_CHUNK = tl.constexpr(2048)
_EXCLUDED = tl.constexpr(-1e30)
"""Finite, so that it still ranks above the ids that must never be chosen."""


class Sampler:
    def __init__(self, device_info: DeviceInfo, rows: int, vocabulary: int) -> None:
        self._chip, self._chunks = device_info, triton.cdiv(vocabulary, _CHUNK.value)
        self._cutoffs, self._sums = device_info.empty(rows), device_info.empty(rows, self._chunks)
        self._scores = device_info.empty(rows, self._chunks, WIDEST.value)
        self._tokens = device_info.empty(rows, self._chunks, WIDEST.value, dtype=torch.int32)

    def __call__(
        self,
        logits: torch.Tensor,
        sampling_metadata: torch.Tensor,
        vocabulary: int,
        width: int,
        cut: bool,
        records: torch.Tensor,
    ) -> None:
        """`cut` says whether any row has a top_k or a top_p."""
        assert width <= WIDEST.value and vocabulary <= self._chunks * _CHUNK.value
        device_info, rows, row = (
            self._chip,
            len(logits),
            (logits, logits.stride(0), vocabulary, sampling_metadata, self._cutoffs),
        )
        shortlist, width = (self._scores, self._tokens, self._sums), 1 if width == 1 else WIDEST.value
        if cut:
            device_info.launch(_cut, (rows,), *row, min(triton.next_power_of_2(vocabulary), 16384), num_warps=32)
        device_info.launch(_shortlist, (rows, self._chunks), *row, *shortlist, width)
        device_info.launch(
            _choose, (rows,), *shortlist, records, self._chunks, triton.next_power_of_2(self._chunks), width
        )


@triton.jit
def _real(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _word(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float64).to(tl.int64, bitcast=True)


@triton.jit
def _weigh(
    logits: tl.tensor, pivot: tl.tensor, top: tl.tensor, rate: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the scores from `pivot` up, the least of them, and the greatest of the rest."""
    weight = tl.zeros((BLOCK // 8,), tl.float32)
    above, below = weight + float("inf"), weight - float("inf")
    for first in range(0, VOCABULARY, BLOCK):
        token = first + tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)
        x = tl.load(logits + token, token < VOCABULARY, float("nan"))
        weight += tl.sum(tl.where(x >= pivot, tl.exp((x - top) * rate), 0.0), 1)
        above = tl.minimum(above, tl.min(tl.where(x >= pivot, x, float("inf")), 1))
        below = tl.maximum(below, tl.max(tl.where(x < pivot, x, -float("inf")), 1))
    return tl.sum(weight, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def _search(
    logits: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    rate: tl.tensor,
    goal: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The greatest score from which up the weight reaches `goal`. Both ends are always scores, so no sort is needed."""
    high = top
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, above, below = _weigh(logits, tl.where(middle > low, middle, high), top, rate, VOCABULARY, BLOCK)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _cut(
    logits: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    sampling_metadata: tl.tensor,
    cutoffs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    temperature, top_p, top_k = (
        _real(sampling_metadata + row * DRAW),
        _real(sampling_metadata + row * DRAW + 1),
        tl.load(sampling_metadata + row * DRAW + 2),
    )
    if (temperature > 0) & ((top_p < 1) | (top_k > 0)):
        zero = temperature * 0  # at this rate each score weighs 1
        _, _, top = _weigh(logits, zero + float("inf"), zero, zero, VOCABULARY, BLOCK)
        total, low, _ = _weigh(logits, zero + _EXCLUDED, top, 1 / temperature, VOCABULARY, BLOCK)
        if (top_k > 0) & (top_k < VOCABULARY):
            low = _search(logits, low, top, zero, top_k.to(tl.float32), VOCABULARY, BLOCK)
            total, _, _ = _weigh(logits, low, top, 1 / temperature, VOCABULARY, BLOCK)
        if top_p < 1:
            low = _search(logits, low, top, 1 / temperature, tl.maximum(top_p * total, 1e-30), VOCABULARY, BLOCK)
        tl.store(cutoffs + row, low)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(key: tl.tensor, token: tl.tensor) -> tl.tensor:
    hashed = _mix(_mix(token.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((hashed >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u / 6)))))  # 1 - u would round a small u away
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _shortlist(
    logits: tl.tensor,
    STRIDE: tl.constexpr,
    VOCABULARY: tl.constexpr,
    sampling_metadata: tl.tensor,
    cutoffs: tl.tensor,
    scores: tl.tensor,
    tokens: tl.tensor,
    sums: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """One chunk's best noisy scores, and its share of the softmax."""
    row, first = tl.program_id(0), tl.program_id(1) * _CHUNK
    token, draw = first + tl.arange(0, _CHUNK), sampling_metadata + row * DRAW
    x = tl.load(logits + row.to(tl.int64) * STRIDE + token, token < VOCABULARY, 0.0)
    temperature = _real(draw)
    if temperature > 0:
        cutoff = tl.load(cutoffs + row, (_real(draw + 1) < 1) | (tl.load(draw + 2) > 0), _EXCLUDED)
        x = tl.where(x >= cutoff, x + temperature * _gumbel(tl.load(draw + 3), token), _EXCLUDED)
    x = tl.where(token < VOCABULARY, tl.where(x > _EXCLUDED, x, _EXCLUDED), -float("inf"))  # no NaN is left
    at = row * tl.num_programs(1) + tl.program_id(1)
    for rank in tl.static_range(WIDTH):
        best, place = tl.max(x, 0, return_indices=True)
        if rank == 0:
            tl.store(sums + at, tl.sum(tl.exp(x - tl.maximum(best, _EXCLUDED)), 0))
        tl.store(scores + at * WIDEST + rank, best)
        tl.store(tokens + at * WIDEST + rank, first + place)
        x = tl.where(token == first + place, -float("inf"), x)


@triton.jit(do_not_specialize_on_alignment=["records"])
def _choose(
    scores: tl.tensor,
    tokens: tl.tensor,
    sums: tl.tensor,
    records: tl.tensor,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, entry = tl.program_id(0), tl.arange(0, BLOCK * WIDTH)
    chunk = row * CHUNKS + entry // WIDTH
    at, live = chunk * WIDEST + entry % WIDTH, entry < CHUNKS * WIDTH
    x, token = tl.load(scores + at, live, -float("inf")), tl.load(tokens + at, live, 0)
    top = tl.max(x, 0)
    total = tl.sum(tl.load(sums + chunk, live & (entry % WIDTH == 0), 0.0) * tl.exp(x - top), 0)
    for rank in tl.static_range(WIDTH):
        best, place = tl.max(x, 0, return_indices=True)
        tl.store(records + row * RECORD + rank, tl.sum(tl.where(entry == place, token, 0), 0))
        tl.store(records + row * RECORD + CHANCES + rank, _word(tl.exp(best - top) / total))
        x = tl.where(entry == place, -float("inf"), x)


def branch(
    device_info: DeviceInfo,
    forward_batch: torch.Tensor,
    before: torch.Tensor,
    records: torch.Tensor,
    sequences: int,
    beam: int,
    level: int,
) -> None:
    """Gives each sequence's `beam` rows in the plan the likeliest children of its rows in the level before."""
    device_info.launch(_branch, (sequences,), forward_batch, before, records, beam, level, num_warps=1)


@triton.jit(do_not_specialize=["beam", "level"])
def _branch(forward_batch: tl.tensor, before: tl.tensor, records: tl.tensor, beam: tl.tensor, level: tl.tensor) -> None:
    sequence, entry = tl.program_id(0), tl.arange(0, WIDEST * WIDEST)
    parents = tl.where(level == 1, 1, beam)
    parent, live = before + (sequence * parents + entry // WIDEST) * RECORD, (entry // WIDEST < parents)
    live &= entry % WIDEST < beam
    probability = tl.load(parent + CHANCES + entry % WIDEST, live, 0).to(tl.float64, bitcast=True)
    probability *= tl.where(level == 1, 1.0, tl.load(parent + PATH, live, 0).to(tl.float64, bitcast=True))
    probability = tl.where(live, tl.where(probability > 0, probability, 0.0), -1.0)
    for place in range(beam):
        best, pick = tl.max(probability, 0, return_indices=True)
        probability = tl.where(entry == pick, -1.0, probability)
        row, source = sequence * beam + place, before + (sequence * parents + pick // WIDEST) * RECORD
        own = tl.full((), 1, tl.int64) << ((level - 1) * beam + place)
        mask = tl.load(source + LINEAGE, level > 1, 0) | own
        tl.store(forward_batch + row * ROW + TOKEN, tl.load(source + pick % WIDEST))
        tl.store(forward_batch + row * ROW + MASK, mask)
        tl.store(records + row * RECORD + PICK, pick)
        tl.store(records + row * RECORD + PATH, _word(best))
        tl.store(records + row * RECORD + LINEAGE, mask)
