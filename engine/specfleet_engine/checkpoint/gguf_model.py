"""A GGUF file's configuration and weights, under the names and in the order that transformers gives them."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.quantization.base import signed
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.checkpoint.zero_tail import Extent, check_tail
from specfleet_engine.kernels.quantised import Quantised, quantize_rows

_ARCHITECTURES = ("llama", "qwen2", "qwen3")
_BLOCK = 32
"""How many weights share a scale in Q4_0 and Q8_0."""
_BITS = {"Q4_0": 4, "Q8_0": 8}
"""The GGML types whose codes the back ends use as they are."""
_FLOAT_TYPES = ("F32", "F16", "BF16")
_ROPE_DIVISORS = "rope_freqs.weight"
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{kind}_proj": f"attn_{kind}" for kind in "qkv"},
    **{f"self_attn.{kind}_norm": f"attn_{kind}_norm" for kind in "qk"},
    **{f"mlp.{kind}_proj": f"ffn_{kind}" for kind in ("gate", "up", "down")},
}
"""GGUF's name for each module of transformers."""
_CONFIG_FIELDS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
"""GGUF's metadata key for each field of config.json."""


class GgufModel:
    """Presents a GGUF file as if it were a checkpoint of transformers."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._architecture = file.metadata.get("general.architecture")
        if self._architecture not in _ARCHITECTURES:
            supported = ", ".join(_ARCHITECTURES)
            raise StartupError(
                f"{file.name} has the architecture {self._architecture!r:.80}; GGUF may have {supported}"
            )
        if self._setting("expert_count", 0):
            raise StartupError(f"{file.name} has experts, which are not supported in GGUF")
        in_layers = {name: entry for name, entry in file.entries.items() if name.startswith("blk.")}
        kinds = Counter(entry.kind for entry in in_layers.values() if len(entry.shape) == 2)
        commonest = max(kinds, key=kinds.__getitem__, default="missing")
        if commonest not in (*_BITS, *_FLOAT_TYPES):
            raise StartupError(f"the layers in {file.name} are {commonest}; take a file of Q4_0 or Q8_0")
        biases = [name for name in in_layers if name.endswith(".bias")]
        if biases and self._architecture != "qwen2":
            raise StartupError(f"{file.name} has {biases[0]}, and only qwen2 may have biases")

    def config(self) -> dict[str, Any]:
        """Returns what the model's config.json would hold."""
        config = {field: self._setting(key) for field, key in _CONFIG_FIELDS.items()}
        rope = {
            "rope_type": self._setting("rope.scaling.type", "none"),
            "rope_theta": self._setting("rope.freq_base", 1e4),
        }
        if rope["rope_type"] == "none":
            rope["rope_type"] = "default"
        elif rope["rope_type"] == "linear":
            rope["factor"] = self._setting("rope.scaling.factor")
        else:
            raise StartupError(
                f"{self._file.name} scales RoPE by {rope['rope_type']!r:.80}, and GGUF may only scale it linearly;"
                " take the model's safetensors"
            )
        return config | {
            "model_type": self._architecture,
            "vocab_size": self._file.entries[self._find("model.embed_tokens.weight")].shape[0],
            "num_key_value_heads": self._setting("attention.head_count_kv", config["num_attention_heads"]),
            "head_dim": self._head_dim(),
            "tie_word_embeddings": "output.weight" not in self._file.entries,
            "rope_parameters": rope,
            "dtype": "bfloat16",
        }

    def rope_divisors(self, count: int) -> torch.Tensor:
        """Returns what each of RoPE's frequencies is divided by, which is how GGUF holds Llama 3's scaling."""
        if _ROPE_DIVISORS not in self._file.entries:
            return torch.ones(count)
        return self._file.values(self._find(_ROPE_DIVISORS, (count,)), torch.float32)

    def storage(self, module: str) -> Storage | None:
        """Returns how a module's matrix will be held, or None for plain values.

        A layer's matrix of a quantised type other than Q4_0 and Q8_0 is rounded again as Q8_0. The LM head and the
        embedding table are always read as plain values.
        """
        if not module.startswith("model.layers."):
            return None
        kind = self._file.entries[self._find(f"{module}.weight")].kind
        return None if kind in _FLOAT_TYPES else Storage("gguf", _BITS.get(kind, 8), _BLOCK)

    def locate(self, name: str) -> str:
        """Names a tensor and its file, for a message."""
        if not name.endswith((".weight", ".bias")):
            name += ".weight"
        return f"{self._find(name)} in {self._file.name}"

    def check_tails(self) -> None:
        """Refuses a file that ends in zeros."""
        entries = self._file.entries.items()
        extents = [Extent(name, entry.shape, entry.start, entry.size_bytes) for name, entry in entries]
        check_tail(Path(self._file.name), extents)

    def plain(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns the slice `where` of a tensor, dequantised to `dtype`."""
        name = self._find(name, shape)
        return self._unpermute(name, self._file.values(name, dtype))[where]

    def quantised(self, module: str, outputs: int, inputs: int) -> Quantised | None:
        """Returns a module's codes and scales, or None if it is held as plain values."""
        storage = self.storage(module)
        if not storage:
            return None
        name = self._find(f"{module}.weight", (outputs, inputs))
        if self._file.entries[name].kind in _BITS:
            # A block is a float16 scale, followed by the codes.
            blocks = self._unpermute(name, self._file.raw(name)).view(outputs, inputs // _BLOCK, -1)
            scales = blocks[..., :2].contiguous().view(torch.float16).float()
            codes = blocks[..., 2:]
            if storage.bits == 4:
                # A byte of Q4_0 holds one weight from each half of its block.
                codes = signed(torch.cat([codes & 15, codes >> 4], dim=2), 4)
            else:
                codes = codes.view(torch.int8)
        else:
            values = self._unpermute(name, self._file.values(name, torch.float32))
            codes, scales = quantize_rows(values.view(-1, _BLOCK))
        return Quantised(codes.reshape(outputs, inputs), scales.view(outputs, -1), storage.bits)

    def _unpermute(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Puts the rows of a query or key matrix into the order of transformers.

        In a Llama's file, the two outputs that RoPE turns together are neighbours instead of half a head apart.
        """
        if self._architecture != "llama" or not name.endswith(("attn_q.weight", "attn_k.weight")):
            return rows
        return rows.view(-1, self._head_dim() // 2, 2, rows.shape[1]).transpose(1, 2).reshape(rows.shape)

    def _head_dim(self) -> int:
        width = self._setting("embedding_length")
        heads = self._setting("attention.head_count")
        if type(width) is not int or type(heads) is not int or heads < 1:
            raise StartupError(f"{self._file.name} cannot have {heads!r:.80} heads in a width of {width!r:.80}")
        size: int = self._setting("attention.key_length", width // heads)
        if type(size) is not int or size < 1 or size % 2:
            raise StartupError(f"a head in {self._file.name} has {size!r:.80} dimensions; it needs an even number")
        rotary_dim = self._setting("rope.dimension_count", size)
        if rotary_dim != size:
            raise StartupError(
                f"RoPE turns {rotary_dim} of a head's {size} dimensions in {self._file.name}; it must turn all"
            )
        return size

    def _setting(self, key: str, default: object = None) -> Any:
        value = self._file.metadata.get(f"{self._architecture}.{key}", default)
        if value is None:
            raise StartupError(f"the metadata in {self._file.name} lack {self._architecture}.{key}")
        return value

    def _find(self, name: str, shape: tuple[int, ...] | None = None) -> str:
        """Returns the file's name for a tensor of transformers, after checking that it is there and has this shape."""
        module, _, last = re.sub(r"^model\.layers\.\d+\.", "", name).rpartition(".")
        layer = f"blk.{name.split('.')[2]}." if name.startswith("model.layers.") else ""
        name = f"{layer}{_MODULES.get(module, module)}.{last}"
        entry = self._file.entries.get(name)
        if not entry:
            raise StartupError(f"{self._file.name} lacks {name}, which its metadata call for")
        if shape and entry.shape != shape:
            raise StartupError(
                f"{name} in {self._file.name} is {list(entry.shape)}, but its metadata give {list(shape)}"
            )
        return name
