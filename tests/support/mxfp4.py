"""Random experts in MXFP4, as gpt-oss stores them."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.checkpoints import save
from tests.support.tiny_models import GPT_OSS, save_model

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}
"""The `quantization_config` of a gpt-oss."""


def random_mxfp4(experts, outputs, inputs, seed=0):
    """Returns the `_blocks` and the `_scales` of a stack of experts, whose weights are near 0.1."""
    generator = torch.Generator().manual_seed(seed)
    shape = (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)


def mxfp4_checkpoint(root, halvings=0, **shape):
    """Returns the folders of a gpt-oss in MXFP4, and of a plain one with the values that transformers decodes from it.

    The experts' weights are halved so many times.
    """
    plain = Path(save_model(root / "plain", **GPT_OSS | shape))
    packed = Path(shutil.copytree(plain, root / "packed"))
    tensors = load_file(plain / "model.safetensors")
    decoded = dict(tensors)
    for seed, name in enumerate([name for name in tensors if name.endswith("_proj")]):
        experts, inputs, outputs = tensors.pop(name).shape
        blocks, scales = random_mxfp4(experts, outputs, inputs, seed)
        scales -= halvings
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    return str(save(packed, tensors, quantization_config=MXFP4)), str(save(plain, decoded))
