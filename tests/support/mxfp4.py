"""Random experts in MXFP4, as gpt-oss stores them."""

import torch

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}
"""The `quantization_config` of a gpt-oss."""


def random_mxfp4(experts, outputs, inputs, seed=0):
    """Returns the `_blocks` and the `_scales` of a stack of experts, whose weights are near 0.1."""
    generator = torch.Generator().manual_seed(seed)
    shape = (experts, outputs, inputs // 32)
    blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
    return blocks, torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
