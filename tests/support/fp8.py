"""Rounds a plain checkpoint to FP8 in the layouts of Qwen and NVIDIA, and writes its values back as a plain one."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import save
from tests.support.tiny_models import save_model

SHAPE = {"hidden_size": 160, "intermediate_size": 288, "num_attention_heads": 10, "num_key_value_heads": 2}
"""No side is a multiple of 128, so the last blocks are short."""


class Layout(NamedTuple):
    settings: dict
    """The `quantization_config`, or with a key `quantization`, the whole of hf_quant_config.json."""
    scale_name: str
    block: tuple[int | None, int | None] = (None, None)
    scale_shape: object = lambda rows, columns: ()
    scale_dtype: torch.dtype = torch.float32


def nvidia(algorithm, exclude=("lm_head",)):
    fields = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": list(exclude)}
    return {"producer": {"name": "modelopt"}, "quantization": fields}


QWEN = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GRID = {"block": (128, 128), "scale_shape": lambda rows, columns: (rows, columns)}
LAYOUTS = {
    "qwen": Layout(QWEN, "weight_scale_inv", scale_dtype=torch.bfloat16, **_GRID),
    "qwen, float32 scales": Layout(QWEN, "weight_scale_inv", **_GRID),
    "powers of two": Layout(
        QWEN | {"scale_fmt": "ue8m0"}, "weight_scale_inv", scale_dtype=torch.float8_e8m0fnu, **_GRID
    ),
    "by tensor": Layout({"quant_method": "fp8", "activation_scheme": "static"}, "weight_scale"),
    "by tensor, as transformers": Layout(QWEN | {"weight_block_size": None}, "weight_scale_inv"),
    "nvidia": Layout(nvidia("FP8"), "weight_scale"),
    "nvidia, in config.json": Layout({"quant_method": "modelopt", "quant_algo": "FP8"}, "weight_scale"),
    "nvidia, no method": Layout({"quant_library": "modelopt", "quant_algo": "FP8"}, "weight_scale"),
    "nvidia by channel": Layout(nvidia("FP8_PER_CHANNEL_PER_TOKEN"), "weight_scale", (1, None), lambda rows, _: rows),
    "nvidia in blocks": Layout(
        nvidia("fp8_pb_wo"), "weight_scale", (128, 128), lambda rows, columns: (rows, 1, columns, 1)
    ),
}


def _round(weight, layout):
    """Returns the codes, the scales and the values that they stand for. Neighbouring scales are far from alike."""
    height, width = (size or side for size, side in zip(layout.block, weight.shape, strict=True))
    bands = [band.split(width, dim=1) for band in weight.split(height)]
    scales = torch.tensor([[block.abs().max() / 448 for block in band] for band in bands])
    scales = (scales * (2 + 6 * torch.rand(scales.shape))).to(layout.scale_dtype)
    spread = torch.kron(scales.float(), torch.ones(height, width))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales.reshape(layout.scale_shape(*scales.shape)), codes.float() * spread


def fp8_checkpoint(root, layout, plain_modules=(), **shape):
    """Returns the folders of a model in FP8 and of its dequantised copy. `plain_modules` are parts of names."""
    plain = Path(save_model(root / "plain", **SHAPE | {"initializer_range": 0.1} | shape))
    packed = Path(shutil.copytree(plain, root / "packed"))
    stored = load_file(plain / "model.safetensors")
    dequantised = dict(stored)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, weight in dequantised.items():
            module = name.removesuffix(".weight")
            if module.endswith("_proj") and not any(part in module for part in plain_modules):
                stored[name], stored[f"{module}.{layout.scale_name}"], dequantised[name] = _round(weight, layout)
                stored[f"{module}.input_scale"] = torch.tensor(3.0)
    if "quantization" in layout.settings:
        (packed / "hf_quant_config.json").write_text(json.dumps(layout.settings))
        save(packed, stored)
    else:
        save(packed, stored, quantization_config=layout.settings)
    return str(packed), str(save(plain, dequantised))
