"""Reads a model's shape from its config.json or its GGUF metadata."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.gguf_model import GgufModel
from specfleet_engine.checkpoint.hub import is_gguf, read_json
from specfleet_engine.checkpoint.lfs_pointers import refuse_stand_in
from specfleet_engine.checkpoint.quantization.base import HEAD
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.models.config import Experts, ModelConfig

_ROPE_TYPES = ("default", "linear", "llama3")
_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class HeadFound(StartupError):
    """An error wherever a model is wanted. Only an engine's own draft may be a head."""

    def __init__(self, folder: Path, kind: str) -> None:
        super().__init__(
            f"{folder} holds a trained head ({kind:.20}), which reads its target's hidden states. So it cannot be a"
            " target, run in a draft pool or be swapped in while serving; start an engine with it as the draft"
        )
        self.folder, self.kind = folder, kind


def _head_kind(data: dict[str, Any]) -> str | None:
    """A Medusa config with a model's fields is that of a whole model, which has the heads beside its own weights."""
    if kind := data.get("speculators_model_type"):
        return str(kind)
    if "draft_vocab_size" in data or "eagle3" in str(data.get("architectures")).lower():
        return "eagle3"
    medusa = data.get("model_type") == "medusa" or ("medusa_num_heads" in data and "num_attention_heads" not in data)
    return "medusa" if medusa else None


def llama_config(data: dict[str, Any]) -> ModelConfig:
    """Raises whatever transformers does for a bad field."""
    return _convert(CONFIG_MAPPING["llama"].from_dict(data | {"model_type": "llama"}), set())


def read_config(folder: Path) -> ModelConfig:
    """`folder` is what `fetch` gives."""
    if is_gguf(folder):
        return gguf_config(GgufFile(folder))
    path, generation = folder / "config.json", folder / "generation_config.json"
    refuse_stand_in(path)
    refuse_stand_in(generation)
    if not path.exists() and "gguf" in str(folder).lower():
        raise StartupError(
            f"{folder} has no config.json; name a GGUF draft with its file, as owner/repository/file.gguf"
        )
    data = read_json(path)
    if kind := _head_kind(data):
        raise HeadFound(folder, kind)
    if (family := data.get("model_type")) not in _FAMILIES:
        raise StartupError(f"{path} has model_type = {family!r:.80}; only {', '.join(_FAMILIES)} are supported")
    required = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
    if family == "qwen2":  # it has its biases whatever this says
        del required["attention_bias"]
    for name, allowed in required.items():
        if (value := data.get(name, allowed)) != allowed:
            raise StartupError(f"{path} has {name} = {value!r:.80}; only {allowed!r} is supported")
    ends = _end_tokens(path) | (_end_tokens(generation) if generation.exists() else set())
    format = find_format(data, path)
    config = _checked({key: value for key, value in data.items() if key != "quantization_config"}, ends, path)
    return _stored_as(config, format.storage) if format else config


def gguf_config(file: GgufFile) -> ModelConfig:
    model = GgufModel(file)
    config = _checked(model.config(), set(), file.name)
    frequencies = torch.tensor(config.frequencies) / model.rope_divisors(len(config.frequencies))
    return _stored_as(replace(config, frequencies=tuple(frequencies.tolist())), model.storage)


def _checked(data: dict[str, Any], ends: set[int], path: Path | str) -> ModelConfig:
    try:
        return _convert(CONFIG_MAPPING[family := data["model_type"]].from_dict(data), ends)
    except Exception as error:  # transformers raises several kinds for a bad field
        cause = " ".join(str(error).split())
        raise StartupError(f"{path} is not a usable {family.capitalize()} configuration: {cause}") from error


def _stored_as(config: ModelConfig, storage: Callable[[str], Storage | None]) -> ModelConfig:
    rows = Counter[Storage | None]()
    for module, width in _matrices(config):
        rows[storage(module)] += width
    head = None if config.tied else storage(HEAD)
    if not (usual := next((kind for kind, _ in rows.most_common() if kind), head)):
        return config
    if config.experts and any(kind and kind.ordered for kind in rows):
        raise StartupError("weights in activation order (desc_act) are not supported in a model with experts")
    shares = tuple((kind, count / rows.total()) for kind, count in rows.items())
    return replace(config, storage=usual, shares=shares, head_storage=head)


def expert_names(config: ModelConfig) -> tuple[str, tuple[str, str, str]]:
    """What checkpoints call a layer's mixture, and an expert's gate, up and down matrices."""
    return ("block_sparse_moe", ("w1", "w3", "w2")) if config.family == "mixtral" else ("mlp", MLP_NAMES)


def _matrices(config: ModelConfig) -> Iterator[tuple[str, int]]:
    """The layers' modules but for routers, each with the side of its matrix that is not the hidden size."""
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        for kind in "qkvo":
            yield (
                f"{layer}.self_attn.{kind}_proj",
                config.head_dim * (config.kv_heads if kind in "kv" else config.heads),
            )
        if config.experts and index in config.experts.layers:
            block, names = expert_names(config)
            for expert in range(config.experts.count):
                yield from ((f"{layer}.{block}.experts.{expert}.{name}", config.experts.intermediate) for name in names)
        else:
            yield from ((f"{layer}.mlp.{name}", config.intermediate) for name in MLP_NAMES)


def _end_tokens(path: Path) -> set[int]:
    given = read_json(path).get("eos_token_id")
    try:
        ids = [] if given is None else list(map(int, given if isinstance(given, list) else [given]))
    except (TypeError, ValueError, OverflowError) as error:
        raise StartupError(f"eos_token_id in {path} must be a token id or a list of them, not {given!r:.80}") from error
    return {token for token in ids if token >= 0}  # some configs write -1 for none


def _convert(config: Any, ends: set[int]) -> ModelConfig:
    rope = config.rope_parameters
    if rope["rope_type"] not in _ROPE_TYPES:
        raise ValueError(f"rope_type {rope['rope_type']!r} is not one of {', '.join(_ROPE_TYPES)}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    head_dim = config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    else:
        frequencies = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)[0]
    return ModelConfig(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        epsilon=config.rms_norm_eps,
        max_positions=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
        dtype=config.dtype if config.dtype in (torch.bfloat16, torch.float16) else torch.float32,
        frequencies=tuple(frequencies.tolist()),
        end_tokens=tuple(sorted(ends)),
        family=config.model_type,
        experts=_experts(config),
        window=_window(config),
    )


def _window(config: Any) -> int | None:
    """As transformers reads it: Llama never has one, and only the dense families look at `layer_types`."""
    window: int | None = None if config.model_type == "llama" else config.sliding_window
    if not window or window >= config.max_position_embeddings:
        return None
    listed = None if config.model_type in ("mixtral", "qwen3_moe") else getattr(config, "layer_types", None)
    kinds = set(listed or ["sliding_attention"])
    if kinds not in ({"sliding_attention"}, {"full_attention"}):
        raise ValueError(
            f"its layers have {' and '.join(sorted(kinds))}; a sliding window is supported in every layer or in none"
        )
    return window if "sliding_attention" in kinds else None


def _experts(config: Any) -> Experts | None:
    layers = tuple(range(config.num_hidden_layers))
    if config.model_type == "mixtral":
        return Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, True, layers)
    if config.model_type == "qwen3_moe":
        layers = tuple(
            i for i in layers if i not in config.mlp_only_layers and (i + 1) % config.decoder_sparse_step == 0
        )
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return Experts(*sizes, config.norm_topk_prob, layers)
    return None
