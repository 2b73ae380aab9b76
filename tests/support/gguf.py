"""Converts a tiny checkpoint to GGUF, with the gguf library."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from specfleet_engine.models.hf_config import read_config
from specfleet_engine.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import save
from tests.support.tiny_models import SPECIALS

_CONFIG_FIELDS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
}
"""The field of config.json behind each of GGUF's metadata keys."""


def convert(model, path, kind="Q8_0", kinds=None, metadata=None):
    """Writes a checkpoint as GGUF. Returns the file, and a plain checkpoint with the file's dequantised values.

    `kind` is the GGML type of the matrices. `kinds` has other types for some tensors, and None for one to leave out.
    """
    import gguf  # A host without the package can still collect the tests that import this module.

    ggml_types = gguf.GGMLQuantizationType
    config = json.loads(Path(model, "config.json").read_text())
    tensors = load_file(f"{model}/model.safetensors")
    family = config["model_type"]
    shape = read_config(Path(model))
    tokens = Tokenizer(Path(model)).vocabulary
    fields = {f"{family}.{key}": config[name] for key, name in _CONFIG_FIELDS.items() if name in config}
    fields |= {f"{family}.rope.freq_base": config["rope_parameters"]["rope_theta"], "tokenizer.ggml.model": "gpt2"}
    fields["tokenizer.ggml.tokens"] = [tokens.get(index, f"[PAD{index}]") for index in range(shape.vocabulary)]
    fields["tokenizer.ggml.token_type"] = [3] * len(SPECIALS) + [1] * (shape.vocabulary - len(SPECIALS))
    fields |= metadata or {}
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture", family))
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], shape.layers)
    for name, tensor in tensors.items():
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        type_name = (kinds or {}).get(gguf_name.removesuffix(".weight"), kind if tensor.dim() == 2 else "F32")
        if not type_name:
            continue
        ggml_type = ggml_types[type_name]
        data = _random_q6_k(*tensor.shape) if type_name == "Q6_K" else gguf.quantize(tensor.numpy(), ggml_type)
        tensors[name] = torch.tensor(gguf.dequantize(data, ggml_type))
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            size = shape.head_dim  # In a head, rows 2i and 2i + 1 are those that were i and i + size / 2.
            data = data[[row - row % size + row % size // 2 + row % 2 * size // 2 for row in range(len(data))]]
        writer.add_tensor(gguf_name, data, raw_dtype=ggml_type)
    if config["rope_parameters"]["rope_type"] == "llama3":
        unscaled = config["rope_parameters"]["rope_theta"] ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        writer.add_tensor("rope_freqs.weight", (unscaled / torch.tensor(shape.frequencies)).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path), str(save(Path(shutil.copytree(model, f"{path}.plain")), tensors))


def _random_q6_k(rows, columns):
    """The library reads this type, but does not write it. A block ends with its float16 scale."""
    blocks = torch.randint(256, (rows, columns // 256, 210), dtype=torch.uint8)
    blocks[..., -2:] = torch.tensor([1e-4]).half().view(torch.uint8)
    return blocks.flatten(1).numpy()
