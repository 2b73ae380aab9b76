"""Tiny generated checkpoints with a byte-level tokenizer."""

from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIALS = ["<|end|>", "<|start|>"]
VOCAB = 256 + len(SPECIALS)
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
QWEN3_MOE |= {"head_dim": 32, "norm_topk_prob": True}
MISTRAL = {"model_type": "mistral", "sliding_window": 21}
QWEN2 = {"model_type": "qwen2"}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
GEMMA3 = {"model_type": "gemma3_text", "head_dim": 32, "query_pre_attn_scalar": 20, "num_hidden_layers": 3}
GEMMA3 |= {"sliding_window": 21, "sliding_window_pattern": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA3 |= {"pad_token_id": None}
GPT_OSS = {"model_type": "gpt_oss", "num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 96}
GPT_OSS |= {"head_dim": 32, "sliding_window": 21, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}}
PHI3 = {"model_type": "phi3", "pad_token_id": None}
SMOLLM3 = {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None}
OLMO2 = {"model_type": "olmo2", "pad_token_id": None}


@dataclass(frozen=True)
class TinyModels:
    """The folders of a target and two drafts that share a tokenizer."""

    target: str
    draft: str
    """The target with a little noise: its first choice is mostly right."""
    useless_draft: str
    """Unrelated weights: its first choice is almost never right under greedy decoding."""


def window(tokens, full_layers=0):
    """Returns Qwen's config fields for a sliding window in all layers but the first `full_layers`."""
    return {"use_sliding_window": True, "sliding_window": tokens, "max_window_layers": full_layers}


def save_tokenizer(folder, specials=SPECIALS):
    """Writes a tokenizer with the special tokens first, and then one token for each byte."""
    vocab = {token: i for i, token in enumerate([*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    named = {"eos_token": specials[0], "unk_token": None, "pad_token": None}  # Or Qwen2's class would add its own.
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **named)
    wrapped.save_pretrained(folder)


def save_model(folder, seed=0, noise=0.0, shard_size="1GB", **overrides):
    """Writes a random model and its tokenizer, and returns the folder. `overrides` are fields of config.json.

    Models with the same `seed` and shape have the same weights, apart from `noise`.
    """
    config = {
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "initializer_range": 0.2,
        "bos_token_id": None,
        "eos_token_id": 0,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config | overrides))
        for weight in model.parameters():
            if weight.dim() == 1 or not weight.any():  # Norms and biases start out uniform, which would hide a fault.
                weight.add_(0.2 * torch.randn_like(weight))
        for weight in model.parameters():
            weight.add_(noise * torch.randn_like(weight))
    model.save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return str(folder)


def make_models(root: Path) -> TinyModels:
    return TinyModels(
        target=save_model(root / "target"),
        draft=save_model(root / "draft", noise=0.005),
        useless_draft=save_model(root / "useless", seed=1, num_hidden_layers=1),
    )


def other_tokenizer(folder):
    """Writes a model whose special tokens have each other's ids."""
    save_model(folder)
    save_tokenizer(folder, ["<|start|>", "<|end|>"])
