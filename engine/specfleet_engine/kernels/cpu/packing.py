"""Packs weights in the layouts that csrc/linear.c, csrc/groups.h and csrc/compressed.c read.

A word is 32 bits of one output's weights. A panel holds the weights of two SIMD vectors of outputs, as
[word, 2, lanes], so that a thread reads them as one stream.
"""

import ctypes
from typing import NamedTuple

import torch
from torch.nn import functional

from specfleet_api.settings import StartupError
from specfleet_engine.kernels.cpu import library
from specfleet_engine.kernels.cpu.fixed_point import to_fixed_point
from specfleet_engine.kernels.cpu.library import FORMATS, WeightEncoding
from specfleet_engine.kernels.cpu.memory import Arena
from specfleet_engine.kernels.quantised import GROUP, Quantised, Weight, split_scales, to_int8

_WEIGHTS_PER_OUTLIER = 512
"""A matrix is compressed only if at most one weight in this many is an outlier. Each costs as much as 64 others."""
_SAMPLED_WEIGHTS = 2**18
"""About how many of a matrix's weights choose its codes."""


class Packed(NamedTuple):
    """A matrix as the cpu back end holds it."""

    words: torch.Tensor  # [streams, panels, words / streams, 2 * lanes] of int32
    scales: torch.Tensor | None  # [outputs] of float32, for every format but plain floats
    format: WeightEncoding
    inputs: int
    outputs: int
    """Padded to whole panels."""
    order: torch.Tensor | None = None
    """See `Quantised.order`."""
    metadata: library.Groups | library.Compressed | None = None
    pointed_at: tuple[torch.Tensor, ...] = ()
    """Keeps alive the tensors that `metadata` points to."""

    @property
    def extra(self) -> int:
        """The address that a matrix product takes as `Op.extra`."""
        if self.metadata:
            return ctypes.addressof(self.metadata)
        return 0 if self.scales is None else self.scales.data_ptr()


class Packer:
    """Packs weights for one build of the library, whose vector width decides the layout."""

    def __init__(self, build: ctypes.CDLL) -> None:
        self._build = build
        self._lanes: int = build.specfleet_lanes()
        self._streams: int = build.specfleet_streams()
        self._has_i16 = bool(build.specfleet_has_i16())
        self._has_b12 = bool(build.specfleet_has_b12())
        self._arena = Arena()

    def pack(self, weight: Weight, int8: bool, gated: bool) -> Packed:
        if isinstance(weight, torch.Tensor) and not int8:
            return self._pack_floats(self._pad_and_interleave(weight, gated))
        quantised = to_int8(weight) if isinstance(weight, torch.Tensor) else weight
        quantised = quantised.rows(self._output_order(len(quantised.codes), gated))
        if not quantised.is_per_channel_int8:
            return self._pack_groups(quantised)
        outputs, inputs = quantised.codes.shape
        words = self._to_panels(quantised.codes ^ -128, self._streams)  # the library reads code + 128, unsigned
        scales = quantised.scales.flatten()
        return Packed(words, scales, WeightEncoding.I8, inputs=inputs, outputs=outputs, order=quantised.order)

    def _output_order(self, count: int, gated: bool) -> torch.Tensor:
        """The outputs in packed order, padded to whole panels.

        A gated panel has one vector of gate outputs, and then the matching vector of up outputs.
        """
        outputs = torch.arange(count + -count % (2 * self._lanes))
        return outputs.view(2, -1, self._lanes).transpose(0, 1).flatten() if gated else outputs

    def _pad_and_interleave(self, weight: torch.Tensor, gated: bool) -> torch.Tensor:
        outputs = self._output_order(len(weight), gated)
        missing = len(outputs) - len(weight)
        if missing:
            return functional.pad(weight, (0, 0, 0, missing))
        return weight[outputs] if gated else weight

    def _pack_floats(self, weight: torch.Tensor) -> Packed:
        if weight.dtype == torch.bfloat16 and self._has_b12:
            compressed = self._compress(weight.contiguous())
            if compressed:
                return compressed
        scales = None
        if weight.dtype == torch.bfloat16 and self._has_i16:
            weight, scales = to_fixed_point(weight)
        words = self._to_panels(weight, self._streams)
        return Packed(words, scales, FORMATS[weight.dtype], inputs=weight.shape[1], outputs=len(weight))

    def _compress(self, weight: torch.Tensor) -> Packed | None:
        """Packs bfloat16 in 12 bits a weight, without loss. Returns None if too many weights would be outliers."""
        outputs, inputs = weight.shape
        panels = outputs // (2 * self._lanes)
        max_outliers = weight.numel() // _WEIGHTS_PER_OUTLIER
        high_bytes = _choose_high_bytes(weight)
        words = torch.empty(1, panels, inputs * 3 // 8, 2 * self._lanes, dtype=torch.int32)
        starts = torch.empty(panels + 1, dtype=torch.int64)
        outliers = torch.empty(max_outliers, library.OUTLIER_BYTES, dtype=torch.uint8)
        metadata = library.Compressed(high_bytes.data_ptr(), starts.data_ptr(), outliers.data_ptr())
        if not self._build.specfleet_compress(
            weight.data_ptr(), panels, inputs, words.data_ptr(), ctypes.byref(metadata), max_outliers
        ):
            return None
        tables = tuple(map(self._copy_to_arena, (high_bytes, starts, outliers[: starts[-1]])))
        return Packed(
            self._copy_to_arena(words),
            scales=None,
            format=WeightEncoding.B12,
            inputs=inputs,
            outputs=outputs,
            metadata=library.Compressed(*(table.data_ptr() for table in tables)),
            pointed_at=tables,
        )

    def _pack_groups(self, weight: Quantised) -> Packed:
        if weight.group % GROUP:
            raise StartupError(
                f"the cpu back end needs groups of a multiple of {GROUP} weights, not {weight.group};"
                " use --backend reference"
            )
        (outputs, inputs) = weight.codes.shape
        (scales, factors) = split_scales(weight.scales)
        table = torch.zeros(16, dtype=torch.int8)
        if weight.codes.dtype != torch.int8:
            code_format = WeightEncoding.FP8
            codes = weight.codes
        elif weight.bits == 8:
            code_format = WeightEncoding.G8
            codes = weight.codes ^ -128
        else:
            low, high = (weight.codes + 8).view(torch.uint8).view(outputs, -1, 2, GROUP // 2).unbind(2)
            code_format = WeightEncoding.G4
            codes = (low | high << 4).flatten(1)
        if weight.levels is not None:
            code_format = WeightEncoding.T4
            byte_levels, unit = weight.byte_levels()
            table = byte_levels ^ -128
            scales = scales / unit
        # [outputs, groups, 1 or 2] becomes [panels, groups, 1 or 2, 2 * lanes].
        group_table = torch.stack([factors] if weight.zeros is None else [factors, weight.zeros.half()], dim=2)
        group_table = self._copy_to_arena(group_table.unflatten(0, (-1, 2 * self._lanes)).movedim(1, -1))
        pointers = (tensor.data_ptr() for tensor in (scales, group_table, table))
        groups = library.Groups(*pointers, weight.group, weight.zeros is not None)
        return Packed(
            self._to_panels(codes, 1),
            scales,
            code_format,
            inputs=inputs,
            outputs=outputs,
            order=weight.order,
            metadata=groups,
            pointed_at=(group_table, table),
        )

    def _to_panels(self, weight: torch.Tensor, streams: int) -> torch.Tensor:
        """Lays [outputs, inputs] out as `Packed.words`. Each stream is contiguous in memory."""
        panels = weight.contiguous().view(torch.int32).unflatten(0, (-1, 2 * self._lanes)).transpose(1, 2)
        return self._copy_to_arena(panels.unflatten(2, (streams, -1)).movedim(2, 0))

    def _copy_to_arena(self, source: torch.Tensor) -> torch.Tensor:
        memory = self._arena.take(source.nbytes + -source.nbytes % 64)[: source.nbytes]  # whole cache lines
        return memory.view(source.dtype).view(source.shape).copy_(source)


def _choose_high_bytes(weight: torch.Tensor) -> torch.Tensor:
    """Returns what the 16 codes of a compressed matrix stand for: 0, and the commonest high bytes of its weights."""
    sampled_rows = weight[:: 1 + weight.numel() // _SAMPLED_WEIGHTS]
    counts = torch.bincount(sampled_rows.view(torch.uint8)[:, 1::2].flatten(), minlength=256)
    commonest = 1 + counts[1:].argsort(descending=True, stable=True)[:15]
    return functional.pad(commonest, (1, 0)).to(torch.uint8)
