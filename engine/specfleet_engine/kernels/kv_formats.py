"""The storage formats of keys and values. This is the definition that every back end follows.

A quantised head is cut into groups. Each group has a scale = max(abs(group)) / the format's largest value.
"""

import math
from typing import NamedTuple

import torch

from specfleet_api.settings import KvDtype

_MAX_VALUES = {KvDtype.FP8: 448.0, KvDtype.INT8: 127.0, KvDtype.FP4: 6.0}
"""The largest value of each quantised format."""
_E2M1_LEVELS = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""The magnitudes of the 4-bit float E2M1, in the order of their codes."""


class HeadFormat(NamedTuple):
    """How one token's key or value of one attention head is stored."""

    kind: KvDtype
    dtype: torch.dtype
    """The model's dtype, which an unquantised head keeps."""
    head_dim: int

    @property
    def max_value(self) -> float:
        return _MAX_VALUES.get(self.kind, 0.0)

    @property
    def groups(self) -> int:
        """The number of scales in a head. A group is gcd(head_dim, 16) values in 4 bits, and gcd(head_dim, 64) in 8."""
        if self.kind == KvDtype.AUTO:
            return 0
        return self.head_dim // math.gcd(self.head_dim, 16 if self.kind == KvDtype.FP4 else 64)

    @property
    def data_bytes(self) -> int:
        """The size of a head without its scales."""
        if self.kind == KvDtype.AUTO:
            return self.head_dim * self.dtype.itemsize
        return self.head_dim // 2 if self.kind == KvDtype.FP4 else self.head_dim

    @property
    def size_bytes(self) -> int:
        """The size of a head with its scales, which are FP8 in the 4-bit format and float32 in the others."""
        return self.data_bytes + self.groups * (1 if self.kind == KvDtype.FP4 else 4)

    def by_layer(self, layers: int, full_layers: frozenset[int]) -> list["HeadFormat"]:
        """The format of each layer: this one, or the unquantised one in `full_layers`."""
        return [self._replace(kind=KvDtype.AUTO) if layer in full_layers else self for layer in range(layers)]

    def hadamard(self, heads: torch.Tensor) -> torch.Tensor:
        """Applies a Hadamard rotation to queries or keys of [..., head_dim], in the 4-bit format only.

        The rotation keeps dot products, and spreads an outlier channel over all the others.
        """
        if self.kind != KvDtype.FP4:
            return heads
        size = self.head_dim & -self.head_dim  # the largest power of two that divides it
        blocks: torch.Tensor = heads.unflatten(-1, (-1, size))
        for _ in range(size.bit_length() - 1):
            even = blocks[..., 0::2]
            odd = blocks[..., 1::2]
            blocks = torch.cat([even + odd, even - odd], dim=-1)
        return blocks.flatten(-2) / math.sqrt(size)

    def pack(self, heads: torch.Tensor) -> torch.Tensor:
        """Encodes [..., head_dim] as [..., size_bytes] of uint8: the values, then the scales."""
        if self.kind == KvDtype.AUTO:
            return heads.to(self.dtype).contiguous().view(torch.uint8)
        grouped = heads.float().unflatten(-1, (self.groups, -1))
        exact_scales = grouped.abs().amax(-1) / self.max_value
        if self.kind == KvDtype.FP4:
            scales = exact_scales.clamp(2**-9, 448).to(torch.float8_e4m3fn)
        else:
            # Rounded to float16, in which a GPU dequantises. It is stored as float32, since a GPU's asynchronous
            # copies move no fewer than four bytes.
            scales = exact_scales.clamp(2**-24, 2**15 / self.max_value).half().float()
        scaled = (grouped / scales.float()[..., None]).flatten(-2).clamp(-self.max_value, self.max_value)
        if self.kind == KvDtype.FP4:
            data = _to_e2m1(scaled)
        elif self.kind == KvDtype.INT8:
            data = scaled.round().to(torch.int8)
        else:
            data = scaled.to(torch.float8_e4m3fn)
        return torch.cat([data.view(torch.uint8), scales.view(torch.uint8)], dim=-1)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        """Decodes [..., size_bytes] of uint8 to [..., head_dim] of `dtype`."""
        if self.kind == KvDtype.AUTO:
            return packed.view(self.dtype)
        data = packed[..., : self.data_bytes]
        scales = packed[..., self.data_bytes :].contiguous()
        if self.kind == KvDtype.FP4:
            levels = torch.tensor([*_E2M1_LEVELS, *(-level for level in _E2M1_LEVELS)], device=packed.device)
            values = levels[torch.stack([data & 15, data >> 4], -1).long()]
            scales = scales.view(torch.float8_e4m3fn)
        else:
            values = data.view(torch.int8 if self.kind == KvDtype.INT8 else torch.float8_e4m3fn).float()
            scales = scales.view(torch.float32)
        return (values.reshape(*scales.shape, -1) * scales.float()[..., None]).flatten(-2).to(self.dtype)


def _to_e2m1(scaled: torch.Tensor) -> torch.Tensor:
    """Rounds to E2M1, and packs two values in a byte, the first in the low half.

    The levels are 0.5 apart below 2, 1 apart below 4, and 2 apart from there.
    """
    size = scaled.abs()
    level = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = level.to(torch.uint8) + 8 * (scaled < 0).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4
