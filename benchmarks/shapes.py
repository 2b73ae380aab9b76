"""Models of a published shape with random weights, for a host that can download nothing."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from specfleet_engine.checkpoint.weights import Weights

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 16384}
SHAPES: dict[str, dict[str, Any]] = {
    "8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1B": _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "70B": _LLAMA_3
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "8x7B": _LLAMA_3
    | {"model_type": "mixtral", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32, "num_local_experts": 8, "num_experts_per_tok": 2},
    "30B-A3B": _LLAMA_3
    | {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128}
    | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gemma-27B": {"model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "head_dim": 128}
    | {"num_hidden_layers": 62, "num_attention_heads": 32, "num_key_value_heads": 16, "sliding_window": 1024},
    "gpt-oss-20B": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "phi-3-mini": {"model_type": "phi3"},
    "olmo-7B": {"model_type": "olmo2"},
    "tiny": {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    | {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128},
}
"""The first five are Llama-3.1-8B, Llama-3.2-1B, Llama-3.1-70B, Mixtral-8x7B and Qwen3-30B-A3B.

Triton's interpreter can run the last.
"""


def save_shape(folder: Path, name: str, **changes: Any) -> Path:
    """Writes the config of `SHAPES[name]` with any changes, and a made-up tokenizer, but no weights."""
    config = AutoConfig.for_model(
        **{"model_type": "llama"} | SHAPES[name] | changes, bos_token_id=None, eos_token_id=None
    )
    config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


class RandomWeights(Weights):
    """A checkpoint that makes up each tensor as it is read.

    The scale keeps activations near 1, and gives the logits the standard deviation `logit_std`.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device, logit_std: float = 1) -> None:
        self.dtype = dtype
        self._device = device
        self._logit_std = logit_std

    def read(self, name: str, *shape: int) -> torch.Tensor:
        weight = torch.empty(shape, dtype=self.dtype, device=self._device)
        if len(shape) == 1:
            return weight.fill_(self._logit_std if name == "model.norm.weight" else 1)
        return weight.normal_(std=shape[1] ** -0.5)

    def read_offset_norm(self, name: str, size: int) -> torch.Tensor:
        return self.read(name, size).float()

    def read_expert(self, name: str, expert: int, *, experts: int, outputs: int, inputs: int) -> torch.Tensor:
        return self.read(name, outputs, inputs)

    def read_part(self, name: str, shape: tuple[int, int], axis: int, start: int, size: int) -> torch.Tensor:
        rows, columns = shape
        return self.read(name, rows, size) if axis else self.read(name, size, columns)

    def fingerprint(self, config: object) -> str:
        return "random"
