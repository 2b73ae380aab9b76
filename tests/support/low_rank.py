"""Random low-rank updates to a model, and the logits of transformers with one merged into the weights."""

import torch
from transformers import AutoModelForCausalLM

from specfleet_engine.models.lora import LoraMatrices


def random_adapter(model, rank, suffixes=("_proj",), seed=0):
    """Updates each linear module whose name ends in one of the `suffixes`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: LoraMatrices(
            a=torch.randn(rank, module.in_features, generator=generator) * 0.1,
            b=torch.randn(module.out_features, rank, generator=generator) * 0.1,
        )
        for name, module in AutoModelForCausalLM.from_pretrained(model).named_modules()
        if isinstance(module, torch.nn.Linear) and name.endswith(suffixes)
    }


@torch.no_grad()
def merged_logits(model, adapter, tokens):
    merged = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for name, (a, b) in adapter.items():
        merged.get_submodule(name).weight += b @ a
    return merged(torch.tensor([tokens])).logits[0]
