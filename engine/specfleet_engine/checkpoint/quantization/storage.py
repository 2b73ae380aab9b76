"""How a model's layers are quantised, as far as its size and its fingerprint go."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from specfleet_api.settings import Quantization
from specfleet_engine.kernels.quantised import GROUP, Quantised, to_fp8, to_int4, to_int8


@dataclass(frozen=True)
class Storage:
    """One kind of quantised matrix. Its repr is part of the fingerprint, and must not change."""

    method: str
    """A `Quantization` if the engine quantises while loading, and otherwise the name of the checkpoint's format."""
    bits: int
    group: int | None = None
    """How many inputs share a scale. None is a whole row."""
    zeros: bool = False
    """Whether each group has a zero point, which makes it asymmetric."""
    ordered: bool = False
    """Whether a group's inputs are scattered over the row, as with GPTQ's activation order (`desc_act`)."""

    @property
    def bytes_each(self) -> float:
        """The memory of one weight, with its share of a group's scale and zero point, which take two bytes each."""
        return self.bits / 8 + (2 * (1 + self.zeros) / self.group if self.group else 0)


AT_LOAD: dict[str, tuple[Storage, Callable[[torch.Tensor], Quantised]]] = {
    Quantization.INT8: (Storage("int8", 8), to_int8),
    Quantization.INT4: (Storage("int4", 4, GROUP), to_int4),
    Quantization.FP8: (Storage("fp8", 8), to_fp8),
}
"""For each way to quantise a plain checkpoint while loading: the result's storage, and the function that does it."""
