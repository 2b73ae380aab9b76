"""Reads a model's shape from its config.json or its GGUF metadata."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.gguf_model import GgufModel
from specfleet_engine.checkpoint.hub import is_gguf, read_json
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.multimodal import text_field
from specfleet_engine.checkpoint.quantization.base import HEAD
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.checkpoint.tied_head import has_own_head, is_tied
from specfleet_engine.checkpoint.unsupported import UnsupportedModel
from specfleet_engine.models.config import AttentionSpec, LongRope, ModelConfig
from specfleet_engine.models.families.base import Family
from specfleet_engine.models.families.llama import LLAMA
from specfleet_engine.models.model_kind import check_generates_text, head_kind
from specfleet_engine.models.projections import Projection, Projections
from specfleet_engine.models.registry import FAMILIES
from specfleet_engine.models.rope import default_max_positions, read_rope


class HeadFound(StartupError):
    """Raised when a folder holds a trained head instead of a model. Only an engine's own draft may be a head."""

    def __init__(self, folder: Path, kind: str) -> None:
        super().__init__(
            f"{folder} holds a trained head ({kind:.20}), which reads its target's hidden states. So it cannot be a"
            " target, run in a draft pool or be swapped in while serving; start an engine with it as the draft"
        )
        self.folder = folder
        self.kind = kind


def read_config(folder: Path) -> ModelConfig:
    """Reads and checks the configuration in a model's folder or GGUF file, as `fetch` returns it."""
    if is_gguf(folder):
        return gguf_config(GgufFile(folder))
    path = folder / "config.json"
    generation_path = folder / "generation_config.json"
    check_not_pointer(path)
    check_not_pointer(generation_path)
    if not path.exists() and "gguf" in str(folder).lower():
        raise StartupError(
            f"{folder} has no config.json; name a GGUF draft with its file, as owner/repository/file.gguf"
        )
    data = read_json(path)
    kind = head_kind(data, path)
    if kind:
        raise HeadFound(folder, kind)
    check_generates_text(data, path)
    family = _find_family(data, path)
    eos_token_ids = _read_eos_token_ids(path)
    if generation_path.exists():
        eos_token_ids |= _read_eos_token_ids(generation_path)
    quantization = find_format(data, path)
    data.pop("quantization_config", None)
    config = _convert_or_explain(family, data, eos_token_ids, path)
    if config.tied and has_own_head(folder, quantization):
        config = replace(config, tied=False)
    return _with_storage(config, quantization.storage) if quantization else config


def gguf_config(file: GgufFile) -> ModelConfig:
    """Reads the configuration from the header of a GGUF file."""
    model = GgufModel(file)
    data = model.config()
    config = _convert_or_explain(FAMILIES[data["model_type"]], data, set(), file.name)
    frequencies = torch.tensor(config.frequencies) / model.rope_divisors(len(config.frequencies))
    if not frequencies.isfinite().all():
        raise StartupError(f"rope_freqs.weight in {file.name} has zeros or values that are not finite; it is damaged")
    return _with_storage(replace(config, frequencies=tuple(frequencies.tolist())), model.storage)


def llama_config(data: dict[str, Any]) -> ModelConfig:
    """Reads the fields as a Llama's, whatever their `model_type`. Raises what transformers does for a bad field."""
    return _convert(LLAMA, data | {"model_type": LLAMA.model_type}, set())


def _find_family(data: dict[str, Any], path: Path) -> Family:
    """Returns the family of a config.json, and refuses a variant of it that the forward pass does not implement."""
    model_type = data.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        refusal = UnsupportedModel if isinstance(model_type, str) else StartupError
        raise refusal(f"{path} has model_type = {model_type!r:.80}; only {', '.join(FAMILIES)} are supported")
    family = FAMILIES[model_type]
    for name, allowed in family.required_fields.items():
        value = text_field(data, name)
        if value not in (allowed, None):
            raise UnsupportedModel(f"{path} has {name} = {value!r:.80}; only {allowed!r} is supported")
    return family


def _read_eos_token_ids(path: Path) -> set[int]:
    given = text_field(read_json(path), "eos_token_id")
    if given is None:
        return set()
    try:
        token_ids = [int(token) for token in (given if isinstance(given, list) else [given])]
    except (TypeError, ValueError, OverflowError) as error:
        raise StartupError(f"eos_token_id in {path} must be a token id or a list of them, not {given!r:.80}") from error
    return {token for token in token_ids if token >= 0}  # Some configs write -1 for none.


def _convert_or_explain(family: Family, data: dict[str, Any], eos_token_ids: set[int], path: Path | str) -> ModelConfig:
    try:
        return _convert(family, data, eos_token_ids)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"{path} cannot be loaded: {error.cause}") from error
    except Exception as error:  # transformers raises several kinds of error for a bad field.
        cause = " ".join(str(error).split())
        raise StartupError(f"{path} is not a usable {family.model_type.capitalize()} configuration: {cause}") from error


def _convert(family: Family, data: dict[str, Any], eos_token_ids: set[int]) -> ModelConfig:
    """Builds the configuration by way of transformers, so that a missing field has the default that it has there."""
    whole_config: Any = CONFIG_MAPPING[family.model_type].from_dict(data)
    is_multimodal = "text_config" in whole_config.sub_configs
    if is_multimodal and not data.get("text_config"):
        raise ValueError("its model_type is that of a multimodal model, but it has no text_config")
    hf_config = whole_config.text_config if is_multimodal else whole_config
    if hf_config.num_attention_heads % hf_config.num_key_value_heads:
        raise ValueError("num_key_value_heads must divide num_attention_heads")
    head_dim = getattr(hf_config, "head_dim", None) or hf_config.hidden_size // hf_config.num_attention_heads
    hf_config.head_dim = head_dim  # The RoPE functions read it from there.
    if not 0 <= hf_config.rms_norm_eps < math.inf:
        raise ValueError(f"rms_norm_eps cannot be {hf_config.rms_norm_eps}")
    dtype = whole_config.dtype or hf_config.dtype
    config = ModelConfig(
        vocabulary=hf_config.vocab_size,
        hidden=hf_config.hidden_size,
        intermediate=hf_config.intermediate_size,
        layers=hf_config.num_hidden_layers,
        heads=hf_config.num_attention_heads,
        kv_heads=hf_config.num_key_value_heads,
        head_dim=head_dim,
        epsilon=hf_config.rms_norm_eps,
        max_positions=default_max_positions(hf_config),
        tied=is_tied(data),
        dtype=dtype if dtype in family.dtypes else family.dtypes[0],
        frequencies=(),
        end_tokens=tuple(sorted(eos_token_ids)),
        family=family.model_type,
        experts=family.read_experts(hf_config) if family.read_experts else None,
        fused_projections=family.fused_projections,
        qkv_bias=family.qkv_bias,
        qk_norm=family.qk_norm,
        eviction_cuts_to_window=family.eviction_cuts_to_window,
    )
    config = config.with_attention(
        list(map(AttentionSpec, family.read_windows(hf_config), family.read_ropes(hf_config)))
    )
    longest = hf_config.max_position_embeddings
    if longest > config.max_positions:
        config = replace(config, long_rope=LongRope(read_rope(hf_config, length=longest), longest))
    return family.read_rest(config, hf_config) if family.read_rest else config


def _with_storage(config: ModelConfig, storage_of: Callable[[str], Storage | None]) -> ModelConfig:
    """Adds how the checkpoint is quantised. `storage_of` answers for one module, by its name."""
    rows = Counter[Storage | None]()
    for projection in _layer_projections(config):
        rows[storage_of(projection.module)] += projection.width
    head_storage = None if config.tied else storage_of(HEAD)
    commonest = next((storage for storage, _ in rows.most_common() if storage), head_storage)
    if not commonest:
        return config
    if config.experts and any(storage and storage.ordered for storage in rows):
        raise UnsupportedModel("weights in activation order (desc_act) are not supported in a model with experts")
    shares = tuple((storage, count / rows.total()) for storage, count in rows.items())
    return replace(config, storage=commonest, shares=shares, head_storage=head_storage)


def _layer_projections(config: ModelConfig) -> Iterator[Projection]:
    """Yields the layers' matrices, except routers."""
    projections = Projections(config)
    experts = config.experts
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        yield from projections.qkv(f"{layer}.self_attn")
        yield projections.attention_output(f"{layer}.self_attn")
        mlps = [projections.dense_mlp(f"{layer}.mlp")]
        if experts and index in experts.layers:
            mlps = [projections.expert(f"{layer}.{experts.module_name}", expert) for expert in range(experts.count)]
        for gate_up, down in mlps:
            yield from (*gate_up, down)
