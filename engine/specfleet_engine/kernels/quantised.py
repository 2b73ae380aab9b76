"""Quantised weights: the one form that every checkpoint format is read into, and that every back end packs."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn import functional

from specfleet_api.settings import StartupError

GROUP = 32
"""The group size of `to_int4`. On the cpu back end, every group size must be a multiple of this."""
_FP8_MAX = 448
_CHUNK_ROWS = 64
"""Rows that a CPU rounds at once. Rounding makes several passes, which are fast while the rows stay in its cache."""


@dataclass(frozen=True)
class Quantised:
    """A quantised matrix, whose weights are `scale * (code - zero)`.

    A row's inputs fall into equal groups, and each group has its own scale and zero point.
    """

    codes: torch.Tensor  # [outputs, inputs] of int8 or float8_e4m3fn. In 4 bits, from -8 to 7
    scales: torch.Tensor  # [outputs, groups] of float32
    bits: int = 8
    zeros: torch.Tensor | None = None  # [outputs, groups] of float32, each a whole number
    levels: torch.Tensor | None = None  # [16] of float32, from -1 to 1: a 4-bit code c stands for levels[c + 8]
    order: torch.Tensor | None = None  # [inputs] of int64: column j multiplies the input order[j]

    def __post_init__(self) -> None:
        assert len(self.scales) == len(self.codes) and self.codes.shape[1] % self.scales.shape[1] == 0

    @classmethod
    def in_groups(
        cls, codes: torch.Tensor, scales: torch.Tensor, group: int, bits: int, zeros: torch.Tensor | None = None
    ) -> "Quantised":
        """Builds a matrix with groups of `group` inputs, the last of which may be short.

        If it is, the groups are subdivided until all are equal.
        """
        inputs = codes.shape[1]
        size = math.gcd(group, inputs) if group < inputs else inputs
        group_indices = torch.arange(0, inputs, size) // group
        return cls(
            codes, scales.float()[:, group_indices], bits, None if zeros is None else zeros.float()[:, group_indices]
        )

    @property
    def group(self) -> int:
        """The number of inputs that share a scale."""
        return self.codes.shape[1] // self.scales.shape[1]

    @property
    def is_per_channel_int8(self) -> bool:
        """Whether it is int8 with one scale for each output and no zero points, which is the fastest to multiply."""
        per_channel = self.scales.shape[1] == 1 and self.zeros is None
        return per_channel and self.bits == 8 and self.codes.dtype == torch.int8

    @property
    def finite(self) -> bool:
        """Whether no code, scale or level is NaN or infinite."""
        if self.codes.dtype != torch.int8 and (self.codes.view(torch.int8) & 127).max() == 127:  # fp8's NaN
            return False
        return all(part is None or part.isfinite().all() for part in (self.scales, self.levels))

    def byte_levels(self) -> tuple[torch.Tensor, int]:
        """Returns the levels as int8, and the byte that stands for 1. MXFP4's are 64ths, and so stay exact."""
        assert self.levels is not None
        unit = 127 if (self.levels * 64).frac().any() else 64
        return (self.levels * unit).round().to(torch.int8), unit

    def rows(self, index: torch.Tensor) -> "Quantised":
        """Selects the outputs in `index`. An index past the end gives a row of zeros."""
        in_range = index < len(self.codes)
        index = index.clamp_max(len(self.codes) - 1)
        codes = self.codes.view(torch.int8)[index]
        zeros = None if self.zeros is None else self.zeros[index]
        scales = self.scales[index] * in_range[:, None]
        return replace(self, codes=codes.view(self.codes.dtype), scales=scales, zeros=zeros)

    def part(self, axis: int, start: int, size: int) -> "Quantised":
        """Cuts out a rank's shard: `size` rows (axis 0) or columns (axis 1), padded with zeros past the end."""
        if not axis:
            return self.rows(torch.arange(start, start + size))
        if self.order is not None:
            raise StartupError("weights in activation order (desc_act) cannot be split for tensor parallelism")
        inputs = self.codes.shape[1]
        per_channel = self.scales.shape[1] == 1 and self.zeros is None
        starts = torch.arange(start, start + size, size if per_channel else math.gcd(self.group, start, size))
        group_indices = starts.clamp_max(inputs - 1) // self.group
        codes = self.codes.view(torch.int8)[:, start : start + size]
        codes = functional.pad(codes, (0, size - codes.shape[1])).view(self.codes.dtype)
        zeros = None if self.zeros is None else self.zeros[:, group_indices]
        return replace(self, codes=codes, scales=self.scales[:, group_indices] * (starts < inputs), zeros=zeros)

    def values(self) -> torch.Tensor:
        """Dequantises to [outputs, inputs] of float32."""
        return to_compact(self, self.codes.device).values()


Weight = torch.Tensor | Quantised


def take_rows(weight: Weight, rows: slice) -> Weight:
    """Returns a range or a stride of a matrix's outputs, such as one projection of a fused matrix."""
    if isinstance(weight, Quantised):
        return weight.rows(torch.arange(len(weight.codes))[rows])
    return weight[rows].contiguous()


def take_shard(weight: Weight, axis: int, start: int, size: int) -> Weight:
    """Returns a rank's shard: `size` rows (axis 0) or columns (axis 1), padded with zeros past the end."""
    if isinstance(weight, Quantised):
        return weight.part(axis, start, size)
    return take_plain_shard(weight, axis, start, size)


def take_plain_shard(weight: torch.Tensor, axis: int, start: int, size: int) -> torch.Tensor:
    """Is `take_shard`, for a matrix that is not quantised."""
    part = weight[:, start : start + size] if axis else weight[start : start + size]
    missing = size - part.shape[axis]
    return functional.pad(part, (0, missing) if axis else (0, 0, 0, missing))


def stacked(parts: list[Weight]) -> Weight:
    """Concatenates matrices along their outputs, as for a fused QKV or gate-up projection."""
    plain = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(plain) == len(parts):
        return torch.cat(plain)
    quantised = [part for part in parts if isinstance(part, Quantised)]
    if plain or len({_scheme(part) for part in quantised}) > 1:
        raise StartupError("a layer's q, k and v must be quantised alike, and so must its gate and up")
    codes = torch.cat([part.codes.view(torch.int8) for part in quantised]).view(quantised[0].codes.dtype)
    scales = torch.cat([part.scales for part in quantised])
    zeros = None
    if any(part.zeros is not None for part in quantised):
        zeros = torch.cat([torch.zeros_like(part.scales) if part.zeros is None else part.zeros for part in quantised])
    return replace(quantised[0], codes=codes, scales=scales, zeros=zeros)


def _scheme(weight: Quantised) -> tuple[object, ...]:
    """What two matrices must have in common to be concatenated."""
    tables = (None if table is None else tuple(table.tolist()) for table in (weight.levels, weight.order))
    return weight.codes.dtype, weight.bits, weight.group, *tables


def quantize_rows(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rounds to [outputs, inputs] of int8, with a float32 scale for each output."""
    scales = weight.abs().amax(dim=1).float().clamp_min(1e-20) / 127
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def to_int8(weight: torch.Tensor) -> Quantised:
    codes, scales = (torch.cat(parts) for parts in zip(*map(quantize_rows, _row_chunks(weight)), strict=True))
    return Quantised(codes, scales[:, None])


def to_fp8(weight: torch.Tensor) -> Quantised:
    scales = weight.abs().amax(dim=1, keepdim=True).float().clamp_min(1e-20) / _FP8_MAX
    return Quantised((weight / scales).to(torch.float8_e4m3fn), scales)


def to_int4(weight: torch.Tensor) -> Quantised:
    codes, scales = (torch.cat(parts) for parts in zip(*map(_round_to_int4, _row_chunks(weight)), strict=True))
    return Quantised(codes, scales, bits=4)


def _round_to_int4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns codes and scales. A group's largest weight becomes -8, whatever its sign, so all 16 codes are used."""
    groups = weight.float().reshape(len(weight), -1, math.gcd(GROUP, weight.shape[1]))
    lowest = groups.amin(2, keepdim=True)
    highest = groups.amax(2, keepdim=True)
    scales = torch.where(highest > -lowest, highest, lowest) / -8
    codes = (groups / scales).nan_to_num_(0).round_().clamp_(-8, 7)
    return codes.to(torch.int8).flatten(1), scales[..., 0]


def _row_chunks(weight: torch.Tensor) -> list[torch.Tensor]:
    return [*weight.split(_CHUNK_ROWS if weight.device.type == "cpu" else len(weight))]


def split_scales(scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Factors scales of [outputs, groups] into a power of two for each output and a float16 for each group.

    Scales that a checkpoint stores in 16 bits lose nothing.
    """
    row_scales = scales.abs().amax(dim=1).clamp_min(1e-20).log2().ceil().exp2()
    return row_scales, (scales / row_scales[:, None]).half()


class Compact(NamedTuple):
    """A matrix as the reference and cuda back ends hold it. A weight is `scale * factor * (code - zero)`."""

    weight: torch.Tensor  # [outputs, inputs]. In 4 bits, two of code + 8 in each uint8, the even input in the low half
    scales: torch.Tensor | None = None  # [outputs], if it is quantised
    factors: torch.Tensor | None = None  # [outputs, groups] of float16
    zeros: torch.Tensor | None = None  # [outputs, groups] of float16
    levels: torch.Tensor | None = None
    order: torch.Tensor | None = None

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] * (2 if self.weight.dtype == torch.uint8 else 1)

    def values(self) -> torch.Tensor:
        """Dequantises to [outputs, inputs]."""
        if self.scales is None:
            return self.weight
        if self.weight.dtype == torch.uint8:
            nibbles = torch.stack([self.weight & 15, self.weight >> 4], dim=2).flatten(1)
            values = nibbles.float() - 8 if self.levels is None else self.levels[nibbles.int()]
        else:
            values = self.weight.float()
        if self.factors is not None:
            groups = values.view(*self.factors.shape, -1) - (0 if self.zeros is None else self.zeros[..., None])
            values = (groups * self.factors[..., None]).flatten(1)
        values = values * self.scales[:, None]
        return values if self.order is None else values[:, self.order.argsort()]


def to_compact(weight: Weight, device: torch.device, int8: bool = False) -> Compact:
    """Packs a weight and moves it to `device`. With `int8`, one that is not yet quantised is rounded to int8."""
    if isinstance(weight, torch.Tensor):
        return Compact(*quantize_rows(weight.to(device))) if int8 else Compact(weight.to(device))
    codes = weight.codes
    per_channel = weight.scales.shape[1] == 1 and weight.zeros is None
    if weight.bits == 4:
        nibbles = (codes + 8).view(torch.uint8)
        codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    scales, factors = (weight.scales[:, 0], None) if per_channel else split_scales(weight.scales)
    zeros = None if weight.zeros is None else weight.zeros.half()
    parts = (codes, scales, factors, zeros, weight.levels, weight.order)
    return Compact(*(None if part is None else part.contiguous().to(device) for part in parts))  # type: ignore[arg-type]


def stack_experts(matrices: list[Compact]) -> Compact:
    """Stacks the experts' matrices along a new first axis. They share one table of levels."""
    first = matrices[0]
    has_zeros = any(matrix.zeros is not None for matrix in matrices)
    if len({(m.weight.dtype, m.weight.shape, None if m.factors is None else m.factors.shape) for m in matrices}) > 1:
        raise StartupError("a layer's experts must be quantised alike")

    def stack(name: str) -> torch.Tensor | None:
        return None if getattr(first, name) is None else torch.stack([getattr(m, name) for m in matrices])

    zeros = [torch.zeros_like(m.factors) if m.zeros is None else m.zeros for m in matrices if m.factors is not None]
    weight = torch.stack([matrix.weight for matrix in matrices])
    return Compact(
        weight,
        scales=stack("scales"),
        factors=stack("factors"),
        zeros=torch.stack(zeros) if has_zeros else None,
        levels=first.levels,
    )
