"""AutoAWQ's GEMM layout."""

from typing import Any

import torch

from specfleet_engine.checkpoint.quantization import base
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""A word holds eight outputs, the even ones first. This is the place of each output in it."""


class Awq:
    """Reads 4-bit weights with zero points, stored as [inputs, outputs / 8] words."""

    markers = ("qweight",)

    def __init__(self, settings: dict[str, Any]) -> None:
        for key in ("version", "format"):  # transformers has used both names.
            base.one_of(settings, key, ("gemm",), "gemm")
        if settings.get("backend") == "llm-awq":
            raise base.NotImplementedSetting("the backend llm-awq has a layout of its own, and only AutoAWQ's is read")
        base.one_of(settings, "zero_point", (True,), True)
        self._storage = Storage("awq", base.one_of(settings, "bits", (4,), 4), base.group_size(settings, 128), True)
        self._left_out = base.names(settings, "modules_to_not_convert")

    def storage(self, module: str) -> Storage | None:
        return None if module == base.HEAD or any(part in module for part in self._left_out) else self._storage

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        def fields(name: str, rows: int) -> torch.Tensor:
            words = tensors.get(f"{module}.{name}", base.WORDS, (rows, -(-outputs // 8)))
            in_order = base.unpack(words, 4).view(rows, -1, 8)[..., _FIELDS].flatten(1)
            return base.signed(in_order.T[:outputs], 4)  # [outputs, rows]

        groups = base.groups_in(inputs, self._storage)
        scales = tensors.get(f"{module}.scales", base.FLOATS, (groups, outputs)).T
        return base.assemble(fields("qweight", inputs), scales, fields("qzeros", groups), self._storage)
