"""A trained head's shape, from its config.json and the target's."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import read_json
from specfleet_engine.models.config import ModelConfig
from specfleet_engine.models.hf_config import llama_config

_EAGLE_SWITCHES = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "bias", "norm_before_fc", "fc_norm", "norm_output"), False),
    "hidden_act": "silu",
    "num_hidden_layers": 1,
    "use_aux_hidden_state": True,
}
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_ANY_HEAD_DIM = 32
"""One that every back end takes."""


@dataclass(frozen=True)
class EagleConfig:
    layer: ModelConfig
    """Its vocabulary is the head's own, which may be a part of the target's."""
    tokens: int
    """The rows of its embedding table."""
    taps: tuple[int, ...]
    """The target's layers whose inputs it reads."""
    target_hidden: int
    normed_residual: bool

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Queries, keys and values each take twice the usual inputs."""
        layer = self.layer
        wider = (layer.heads + 2 * layer.kv_heads) * layer.head_dim * layer.hidden
        each = layer.storage.bytes_each if layer.storage else 1 if int8 else dtype.itemsize
        return layer.matrix_bytes(dtype, int8) + int(wider * each)

    def weight_bytes(self, dtype: torch.dtype, int8: bool, shared: int = 0) -> int:
        """`shared` is 1 if it uses the target's embedding table."""
        rows = len(self.taps) * self.target_hidden + (0 if shared else self.tokens)
        return self.matrix_bytes(dtype, int8) + rows * self.layer.hidden * dtype.itemsize

    def state_bytes(self, dtype: torch.dtype) -> int:
        """What each token takes of the target's pages beside its KV."""
        return self.layer.hidden * dtype.itemsize


@dataclass(frozen=True)
class MedusaConfig:
    layer: ModelConfig
    """Only its vocabulary and its width mean anything: these heads do not attend."""
    heads: int
    blocks: int

    def matrix_bytes(self, dtype: torch.dtype, int8: bool) -> int:
        """Of one head."""
        layer, plain = self.layer, 1 if int8 else dtype.itemsize
        each = layer.storage.bytes_each if layer.storage else plain
        return int(layer.hidden * (self.blocks * layer.hidden * each + layer.vocabulary * plain))

    def weight_bytes(self, dtype: torch.dtype, int8: bool, shared: int = 0) -> int:
        """`shared` of the heads use another's matrix for logits, or the target's."""
        output_bytes = self.layer.vocabulary * self.layer.hidden * (1 if int8 else dtype.itemsize)
        return self.heads * self.matrix_bytes(dtype, int8) - shared * output_bytes

    def state_bytes(self, dtype: torch.dtype) -> int:
        return 0


HeadConfig = EagleConfig | MedusaConfig


def read_head_config(folder: Path, kind: str, target: ModelConfig) -> HeadConfig:
    path = folder / "config.json"
    data = read_json(path)
    if kind not in ("eagle3", "medusa"):
        raise StartupError(f"{path} describes a head of the kind {kind!r:.80}; only EAGLE-3 and Medusa are supported")
    try:
        _require(data, {"quantization_config": None, "logit_scale": 1})
        return _eagle(data, target) if kind == "eagle3" else _medusa(data, target)
    except Exception as error:  # transformers raises several kinds for a bad field
        raise StartupError(f"the head of {path} cannot be used: {' '.join(str(error).split())}") from error


def _eagle(data: dict[str, Any], target: ModelConfig) -> EagleConfig:
    nested, extra = _section(data, "transformer_layer_config"), _section(data, "eagle_config")
    _require(nested | data | extra, _EAGLE_SWITCHES)
    fields = nested or data
    theta = (fields | _section(fields, "rope_parameters")).get("rope_theta", 1)
    if type(theta) not in (int, float) or not 0 < theta < math.inf:
        raise ValueError(f"rope_theta must be a positive number, not {theta!r:.80}")
    layer = llama_config(fields)
    _check_target(_count(data, "target_hidden_size", default=layer.hidden), layer.vocabulary, target)
    # The same name counts from a layer's input at the top level, and from its output under eagle_config.
    taps = _layer_ids(data) or [index + 1 for index in _layer_ids(extra)]
    taps = sorted(taps or (2, target.layers // 2, target.layers - 3))
    if len(set(taps)) < len(taps) or not all(0 <= tap < target.layers for tap in taps):
        raise ValueError(
            f"it reads the inputs of layers {taps}, which must differ, and the target's are 0 to {target.layers - 1}"
        )
    vocabulary = _count(data, "draft_vocab_size", default=layer.vocabulary)
    # It drafts at any length: the config gives the one that it was trained at.
    own = replace(layer, vocabulary=vocabulary, max_positions=target.max_positions)
    if type(normed := data.get("norm_before_residual", bool(nested))) is not bool:
        raise ValueError(f"norm_before_residual must be true or false, not {normed!r:.80}")
    return EagleConfig(own, layer.vocabulary, tuple(taps), target.hidden, normed)


def _medusa(data: dict[str, Any], target: ModelConfig) -> MedusaConfig:
    hidden = _count(data, "hidden_size", default=target.hidden)
    _check_target(hidden, _count(data, "vocab_size", default=target.vocabulary), target)
    vocabulary = _count(data, "truncated_vocab_size", default=target.vocabulary)
    sizes = (vocabulary, hidden, hidden, 1, 1, 1, _ANY_HEAD_DIM, target.epsilon, target.max_positions)
    layer = ModelConfig(*sizes, False, target.dtype, (0.0,) * (_ANY_HEAD_DIM // 2), ())
    heads = _count(data, "medusa_num_heads", "num_heads")
    return MedusaConfig(layer, heads, _count(data, "medusa_num_layers", "num_hidden_layers", default=1))


def _section(data: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := data.get(name) or {}, dict):
        raise ValueError(f"{name} must be an object, not {section!r:.80}")
    return section


def _layer_ids(data: dict[str, Any]) -> list[int]:
    if not isinstance(ids := data.get(_LAYER_IDS) or [], list) or any(type(index) is not int for index in ids):
        raise ValueError(f"{_LAYER_IDS} must be a list of whole numbers, not {ids!r:.80}")
    return ids


def _require(data: dict[str, Any], values: dict[str, Any]) -> None:
    for name, allowed in values.items():
        if (value := data.get(name)) not in (allowed, None):
            raise ValueError(f"it has {name} = {value!r:.80}, and only {allowed!r} is supported")


def _count(data: dict[str, Any], *names: str, default: int | None = None) -> int:
    """By the first of the names that is given."""
    name, value = next(((name, data[name]) for name in names if data.get(name) is not None), (names[0], default))
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a whole number from 1, not {value!r:.80}")
    return value


def _check_target(hidden: int, vocabulary: int, target: ModelConfig) -> None:
    if hidden != target.hidden:
        raise ValueError(f"it was trained for a target of hidden size {hidden}, and this one has {target.hidden}")
    if vocabulary != target.vocabulary:
        raise ValueError(f"it was trained for a vocabulary of {vocabulary}, and the target has {target.vocabulary}")
