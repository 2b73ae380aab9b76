"""LoRA adapters that PEFT writes, and PEFT as the oracle for them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(folder, model, seed=0, **config):
    """Writes a random adapter for the model in the folder `model`. `config` has fields of PEFT's `LoraConfig`."""
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        adapted = get_peft_model(_load(model), LoraConfig(**usual | config))
        for name, weight in adapted.named_parameters():
            if ".lora_" in name:
                weight.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return str(folder)


def peft_model(model, adapter):
    """The model with the adapter, or with None, without one."""
    return PeftModel.from_pretrained(_load(model), adapter) if adapter else _load(model)


def peft_greedy(model, adapter, prompts, count):
    """The first `count` greedy tokens after each of these lists of ids."""
    oracle = peft_model(model, adapter)
    replies = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
        replies.append(
            tuple(oracle.generate(input_ids=ids, max_new_tokens=count, **options)[0, len(prompt) :].tolist())
        )
    return replies


def _load(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
