"""The FP8 layouts of NVIDIA's Model Optimizer. Its scales for activations and KV are ignored."""

import fnmatch
import re
from typing import Any

import torch

from specfleet_engine.checkpoint.quantization import base, fp8
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

_BLOCKS: dict[str, tuple[int | None, int | None]] = {
    "FP8": (None, None),
    "W8A16_FP8": (None, None),
    "FP8_PER_CHANNEL_PER_TOKEN": (1, None),
    "FP8_PB_WO": fp8.BLOCK,
}
"""For each `quant_algo`, how many outputs and how many inputs share a scale. None is all of them."""


class ModelOpt:
    """Reads e4m3 weights. Its settings are those that `unwrap` returns."""

    markers = ("weight_scale",)

    def __init__(self, settings: dict[str, Any]) -> None:
        algorithm = str(settings["quant_algo"]).upper()
        if algorithm not in _BLOCKS:
            raise base.NotImplementedSetting(
                f"the weights are Model Optimizer's {algorithm!r:.80}, and must be {' or '.join(_BLOCKS)}"
            )
        self._block = _BLOCKS[algorithm]
        self._storage = Storage("modelopt", 8, self._block[1])
        listed = [base.HEAD, *base.names(settings, "exclude_modules"), *base.names(settings, "ignore")]
        self._endings = tuple(f".{name}" for name in listed)
        # An entry is a wildcard for a module, or for one that holds it.
        self._left_out = re.compile(
            "|".join(fnmatch.translate(name + below) for name in listed for below in ("", ".*"))
        )

    def storage(self, module: str) -> Storage | None:
        return None if module.endswith(self._endings) or self._left_out.match(module) else self._storage

    def read(self, tensors: base.Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        codes = tensors.get(f"{module}.weight", (torch.float8_e4m3fn,), (outputs, inputs))
        scales = tensors.get(f"{module}.weight_scale", base.FLOATS)
        block_outputs, block_inputs = self._block
        return fp8.in_blocks(codes, scales, (block_outputs or outputs, block_inputs or inputs))


def wrote(settings: dict[str, Any]) -> bool:
    """Returns whether a `quantization_config` is Model Optimizer's. Some of its releases give no `quant_method`."""
    method = settings.get("quant_method")
    if method is None:
        return "quant_algo" in settings or "quantization" in settings
    return str(method).lower().startswith("modelopt")


def unwrap(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the fields, which hf_quant_config.json keeps one level down. None if only the KV cache has scales."""
    fields = settings.get("quantization", settings)
    if not isinstance(fields, dict) or "quant_algo" not in fields:
        raise ValueError("it must name the format of the weights in quant_algo")
    return None if fields["quant_algo"] is None else fields | {"quant_method": "modelopt"}
