"""How a head's keys or values are stored: the definition that every back end follows.

A quantised head is cut into groups. Each group has a scale, which takes its largest value to the format's largest.
"""

import math
from typing import NamedTuple

import torch

from specfleet_api.settings import KvDtype

_TOPS = {KvDtype.FP8: 448.0, KvDtype.INT8: 127.0, KvDtype.FP4: 6.0}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class HeadFormat(NamedTuple):
    kind: KvDtype
    dtype: torch.dtype
    """The model's."""
    head_dim: int

    @property
    def top(self) -> float:
        return _TOPS.get(self.kind, 0.0)

    @property
    def groups(self) -> int:
        """Scales for one head: one for each 16 values in 4 bits, for each 64 in 8, or for fewer if that divides it."""
        if self.kind == KvDtype.AUTO:
            return 0
        return self.head_dim // math.gcd(self.head_dim, 16 if self.kind == KvDtype.FP4 else 64)

    @property
    def data_bytes(self) -> int:
        if self.kind == KvDtype.AUTO:
            return self.head_dim * self.dtype.itemsize
        return self.head_dim // 2 if self.kind == KvDtype.FP4 else self.head_dim

    @property
    def size_bytes(self) -> int:
        return self.data_bytes + self.groups * (1 if self.kind == KvDtype.FP4 else 4)

    def by_layer(self, layers: int, full_layers: frozenset[int]) -> list["HeadFormat"]:
        return [self._replace(kind=KvDtype.AUTO) if layer in full_layers else self for layer in range(layers)]

    def spread(self, heads: torch.Tensor) -> torch.Tensor:
        """In 4 bits, queries and keys take a Hadamard rotation, which keeps products and evens out large channels."""
        if self.kind != KvDtype.FP4:
            return heads
        size = self.head_dim & -self.head_dim
        blocks: torch.Tensor = heads.unflatten(-1, (-1, size))
        for _ in range(size.bit_length() - 1):
            even, odd = blocks[..., 0::2], blocks[..., 1::2]
            blocks = torch.cat([even + odd, even - odd], dim=-1)
        return blocks.flatten(-2) / math.sqrt(size)

    def pack(self, heads: torch.Tensor) -> torch.Tensor:
        """[..., head_dim] to [..., size_bytes] of uint8: the values, then the scales."""
        if self.kind == KvDtype.AUTO:
            return heads.to(self.dtype).contiguous().view(torch.uint8)
        grouped = heads.float().unflatten(-1, (self.groups, -1))
        wanted = grouped.abs().amax(-1) / self.top
        if self.kind == KvDtype.FP4:
            scales = wanted.clamp(2**-9, 448).to(torch.float8_e4m3fn)
        else:  # a GPU undoes it in float16. It takes four bytes, since no fewer can be copied ahead of their use
            scales = wanted.clamp(2**-24, 2**15 / self.top).half().float()
        scaled = (grouped / scales.float()[..., None]).flatten(-2).clamp(-self.top, self.top)
        if self.kind == KvDtype.FP4:
            data = _to_e2m1(scaled)
        else:
            data = scaled.round().to(torch.int8) if self.kind == KvDtype.INT8 else scaled.to(torch.float8_e4m3fn)
        return torch.cat([data.view(torch.uint8), scales.view(torch.uint8)], dim=-1)

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        if self.kind == KvDtype.AUTO:
            return packed.view(self.dtype)
        data, scales = packed[..., : self.data_bytes], packed[..., self.data_bytes :].contiguous()
        if self.kind == KvDtype.FP4:
            levels = torch.tensor([*_E2M1, *(-level for level in _E2M1)], device=packed.device)
            values, scales = levels[torch.stack([data & 15, data >> 4], -1).long()], scales.view(torch.float8_e4m3fn)
        else:
            values = data.view(torch.int8 if self.kind == KvDtype.INT8 else torch.float8_e4m3fn).float()
            scales = scales.view(torch.float32)
        return (values.reshape(*scales.shape, -1) * scales.float()[..., None]).flatten(-2).to(self.dtype)


def _to_e2m1(scaled: torch.Tensor) -> torch.Tensor:
    """Two values to a byte, the first in the low half. Levels are 0.5 apart below 2, then 1, then 2."""
    size = scaled.abs()
    level = torch.where(size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    codes = level.to(torch.uint8) + 8 * (scaled < 0).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4
