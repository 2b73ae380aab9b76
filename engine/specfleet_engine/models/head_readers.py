"""Reads a trained head's shape from its config.json, in each published layout, and checks it against the target."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import QUANT_FILE, read_json
from specfleet_engine.checkpoint.unsupported import UnsupportedModel
from specfleet_engine.kernels.forward_batch import MAX_TREE_NODES
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.head_config import DFlashConfig, EagleConfig, Fusion, HeadConfig, MedusaConfig
from specfleet_engine.models.hf_config import llama_config

_Fields = dict[str, Any]

_REQUIRED_FIELDS = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_aux_hidden_state": True,
    "is_neox_style": True,
    "partial_rotary_factor": 1,
    "kv_lora_rank": None,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1,
    "projector_type": None,
}
"""Fields of an EAGLE-3 or DFlash config.json that must be absent or have this value."""
_LAYER_SECTION = "transformer_layer_config"
"""Where speculators puts the decoder layers' fields. The other layouts have them at the top level."""
_EAGLE_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_FULL = "full_attention"
_SLIDING = "sliding_attention"
_DFLASH_BLOCK_SIZE = 16
"""The published size, for TorchSpec's configs, which give none."""
_QWEN3_HEAD_DIM = 128
"""Qwen3's default. Llama's follows from the hidden size."""
_ANY_HEAD_DIM = 32
"""A head size that every back end accepts, for Medusa, which has no attention."""


def read_head_config(folder: Path, kind: str, target: ModelConfig) -> HeadConfig:
    """Reads the config.json of a head of the given `kind`, and checks that it was trained for such a target."""
    path = folder / "config.json"
    data = read_json(path)
    if (folder / QUANT_FILE).exists():
        raise UnsupportedModel(f"the head in {folder} has a {QUANT_FILE}, and quantised heads are not supported")
    try:
        _require(data, {"quantization_config": None, "logit_scale": 1})
        return {"eagle3": _eagle, "dflash": _dflash, "medusa": _medusa}[kind](data, target)
    except UnsupportedModel as error:
        raise UnsupportedModel(f"the head of {path} cannot be used: {error.cause}") from error
    except Exception as error:  # transformers raises several kinds of error for a bad field.
        raise StartupError(f"the head of {path} cannot be used: {' '.join(str(error).split())}") from error


def _eagle(data: _Fields, target: ModelConfig) -> HeadConfig:
    eagle_section = _section(data, "eagle_config")
    fields = _section(data, _LAYER_SECTION) | data | eagle_section
    layer = _decoder(data, fields, target)
    # The same name counts from a layer's input at the top level, and from its output under eagle_config.
    taps = _layer_ids(data, _EAGLE_LAYER_IDS) or [index + 1 for index in _layer_ids(eagle_section, _EAGLE_LAYER_IDS)]
    fusion = Fusion(
        taps=_checked_taps(taps or [2, target.layers // 2, target.layers - 3], target),
        target_hidden=target.hidden,
        norm_each=_flag(fields, "fc_norm"),
        norm_all=_flag(fields, "norm_before_fc"),
    )
    # The kernels count a window back from a token's position, and this head's slot is its position less 1.
    windows = [window and window + 1 for window in _windows(fields, layer.layers)]
    return EagleConfig(
        layer=_with_windows(layer, windows),
        tokens=target.vocabulary,
        fusion=fusion,
        normed_residual=_flag(data, "norm_before_residual", default=_LAYER_SECTION in data),
        normed_output=_flag(fields, "norm_output"),
    )


def _dflash(data: _Fields, target: ModelConfig) -> HeadConfig:
    fields = _section(data, _LAYER_SECTION) | data | _section(data, "dflash_config")
    layer = _decoder(data, fields, target)
    # speculators counts from a layer's input, and the others from its output.
    taps = _layer_ids(fields, "aux_hidden_state_layer_ids")
    taps = taps or [index + 1 for index in _layer_ids(fields, "target_layer_ids") or _spread(layer.layers, target)]
    block_size = _count(fields, "block_size", default=_DFLASH_BLOCK_SIZE)
    if not 2 <= block_size <= MAX_TREE_NODES:
        raise ValueError(f"block_size must be from 2 to {MAX_TREE_NODES}, not {block_size}")
    mask_token = fields.get("mask_token_id")
    if type(mask_token) is not int or not 0 <= mask_token < target.vocabulary:
        raise ValueError(f"mask_token_id must be a token id below {target.vocabulary}, not {mask_token!r:.80}")
    windows = _windows(fields, layer.layers)
    if any(window and window < block_size for window in windows):
        raise ValueError(f"its sliding window is shorter than its block of {block_size}")
    return DFlashConfig(
        layer=_with_windows(layer, windows),
        tokens=target.vocabulary,
        fusion=Fusion(_checked_taps(taps, target), target.hidden),
        block_size=block_size,
        mask_token=mask_token,
        causal=_is_causal(fields, windows),
        first_predicting=0 if _flag(fields, "sample_from_anchor") else 1,
    )


def _medusa(data: _Fields, target: ModelConfig) -> HeadConfig:
    hidden = _count(data, "hidden_size", default=target.hidden)
    _check_target(hidden, _count(data, "vocab_size", default=target.vocabulary), target)
    layer = ModelConfig(
        vocabulary=_count(data, "truncated_vocab_size", default=target.vocabulary),
        hidden=hidden,
        intermediate=hidden,
        layers=1,
        heads=1,
        kv_heads=1,
        head_dim=_ANY_HEAD_DIM,
        epsilon=target.epsilon,
        max_positions=target.max_positions,
        tied=False,
        dtype=target.dtype,
        frequencies=(0.0,) * (_ANY_HEAD_DIM // 2),
        end_tokens=(),
    )
    heads = _count(data, "medusa_num_heads", "num_heads")
    return MedusaConfig(layer, heads, _count(data, "medusa_num_layers", "num_hidden_layers", default=1))


def _decoder(data: _Fields, fields: _Fields, target: ModelConfig) -> ModelConfig:
    """Reads the decoder layers of an EAGLE-3 or DFlash head. `fields` has those of all of `data`'s sections."""
    _require(fields, _REQUIRED_FIELDS)
    _require(fields | _section(fields, "rope_parameters"), {"partial_rotary_factor": 1})
    layer = _llama_or_qwen3(_section(data, _LAYER_SECTION) or data).extended_to(target.max_positions)
    _check_target(_count(data, "target_hidden_size", default=layer.hidden), layer.vocabulary, target)
    vocabulary = _count(data, "draft_vocab_size", default=layer.vocabulary)
    # The head drafts at any length. Its config.json gives only the length that it was trained at.
    return replace(layer, vocabulary=vocabulary, max_positions=target.max_positions)


def _llama_or_qwen3(fields: _Fields) -> ModelConfig:
    fields = {"num_hidden_layers": 1} | fields
    if fields.get("model_type") == "qwen3":
        fields = {"head_dim": _QWEN3_HEAD_DIM} | fields
    if fields.get("head_dim") is None:
        return llama_config(fields)
    # transformers wants a Llama's heads to divide its hidden size, even where they have a size of their own.
    all_heads = _count(fields, "num_attention_heads") * _count(fields, "head_dim")
    return replace(llama_config(fields | {"hidden_size": all_heads}), hidden=_count(fields, "hidden_size"))


def _windows(fields: _Fields, layers: int) -> list[int | None]:
    """Reads each layer's sliding window. Without `layer_types` or `use_swa`, a `sliding_window` is only a leftover."""
    types = fields.get("layer_types") or [_FULL] * layers
    if not isinstance(types, list) or len(types) != layers or any(each not in (_FULL, _SLIDING) for each in types):
        raise ValueError(f"layer_types must list {_FULL} or {_SLIDING} for each of {layers} layers, not {types!r:.80}")
    if _flag(fields, "use_swa") and _SLIDING not in types:
        types = [_SLIDING] * layers
    name = "swa_window_size" if "swa_window_size" in fields else "sliding_window"
    return [_count(fields, name) if each == _SLIDING else None for each in types]


def _with_windows(layer: ModelConfig, windows: list[int | None]) -> ModelConfig:
    pairs = zip(layer.attention, windows, strict=True)
    return layer.with_attention([spec._replace(window=window) for spec, window in pairs])


def _is_causal(fields: _Fields, windows: list[int | None]) -> bool:
    """Reads how a DFlash block attends to itself. Unless it is told, only a `sliding_attention` layer is causal."""
    for name in ("is_causal", "causal"):
        if fields.get(name) is not None:
            return _flag(fields, name)
    if _SLIDING not in (fields.get("layer_types") or ()) or _flag(fields, "sliding_window_non_causal"):
        return False
    if not all(windows):
        raise UnsupportedModel("its layer_types mix causal sliding attention and non-causal full attention")
    return True


def _spread(count: int, target: ModelConfig) -> list[int]:
    """DFlash's default: the outputs of `count` layers, evenly spaced from the second to the third from the end."""
    if count == 1:
        return [target.layers // 2]
    return [round(1 + index * (target.layers - 4) / (count - 1)) for index in range(count)]


def _checked_taps(taps: list[int], target: ModelConfig) -> tuple[int, ...]:
    taps = sorted(taps)
    if len(set(taps)) < len(taps) or not all(0 <= tap < target.layers for tap in taps):
        raise ValueError(
            f"it reads the inputs of layers {taps}, which must differ, and the target's are 0 to {target.layers - 1}"
        )
    return tuple(taps)


def _section(data: _Fields, name: str) -> _Fields:
    section = data.get(name) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{name} must be an object, not {section!r:.80}")
    return section


def _layer_ids(data: _Fields, name: str) -> list[int]:
    ids = data.get(name) or []
    if not isinstance(ids, list) or any(type(index) is not int for index in ids):
        raise ValueError(f"{name} must be a list of whole numbers, not {ids!r:.80}")
    return ids


def _flag(data: _Fields, name: str, default: bool = False) -> bool:
    value = default if data.get(name) is None else data[name]
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be true or false, not {value!r:.80}")
    return value


def _require(data: _Fields, values: _Fields) -> None:
    for name, allowed in values.items():
        value = data.get(name)
        if value not in (allowed, None):
            remedy = "which is not supported" if allowed is None else f"and only {allowed!r} is supported"
            raise UnsupportedModel(f"it has {name} = {value!r:.80}, {remedy}")


def _count(data: _Fields, *names: str, default: int | None = None) -> int:
    """Reads a positive whole number, from the first of the `names` that `data` has."""
    name, value = next(((name, data[name]) for name in names if data.get(name) is not None), (names[0], default))
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r:.80}")
    return value


def _check_target(hidden: int, vocabulary: int, target: ModelConfig) -> None:
    if hidden != target.hidden:
        raise ValueError(f"it was trained for a target of hidden size {hidden}, and this one has {target.hidden}")
    if vocabulary != target.vocabulary:
        raise ValueError(f"it was trained for a vocabulary of {vocabulary}, and the target has {target.vocabulary}")
