"""What vLLM keeps of a sequence in each layer: keys and values, a latent, or a recurrent state."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from specfleet_api.settings import KvDtype
from specfleet_cli.plan.errors import CannotSize
from specfleet_cli.plan.vllm.checkpoint import MAX_LAYERS, Checkpoint, optional_size, size

_INDEX_GROUP = 128
"""A sparse attention's index keys are fp8, with a float32 scale for every so many values."""
_WINDOW_FIELDS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_STATELESS = ("moe", "mlp")
_OLDER_NAMES = {"attention": "full_attention", "mamba": "linear_attention"}
_UNUSUAL_FIELD = re.compile(
    r"mamba|ssm|state_size|linear_att|hybrid|block_(configs|types)|compress|swa_|sparse_att|cross_attention|index_"
    r"|attention_(types|layers)|rescale_every|num_blocks"
)
"""Without a list of the layers' types, such a field means that they are not all the usual attention."""
_OTHER_KV_FIELD = re.compile(r"multi_query|kv_heads|head_kv|attn_config|query_groups")


@dataclass(frozen=True)
class LayerCache:
    """One rank's part of one layer's cache."""

    token_bytes: int = 0
    window: int | None = None
    """How many of a sequence's last tokens are kept. None is all."""
    state_bytes: int = 0
    """One copy of a recurrent state, which does not grow with the sequence."""


@dataclass(frozen=True)
class CacheFormat:
    """What decides the size of a layer's cache, besides the model."""

    ranks: int
    value_bytes: int
    kv_dtype: KvDtype
    full_layers: frozenset[int] = frozenset()
    float32_states: bool = False
    """Whether a recurrent state's matrices are float32 whatever the model says, as on most CPUs."""

    def head_bytes(self, width: int) -> int:
        """Returns the size of one head's key or value for one token, with its scales."""
        sizes = {KvDtype.FP8: width, KvDtype.INT8: width + 4, KvDtype.FP4: width // 2 + width // 16}
        return sizes.get(self.kv_dtype, width * self.value_bytes)


def layer_caches(checkpoint: Checkpoint, format: CacheFormat) -> list[LayerCache]:
    """Returns the cache of each layer that has one. Raises `CannotSize` for a kind of layer that is not known."""
    text = checkpoint.text
    kinds = _layer_types(checkpoint)
    # The last layers may read the KV of earlier ones.
    kinds = kinds[: len(kinds) - (optional_size(text, "num_kv_shared_layers") or 0)]
    caches = []
    for index, kind in enumerate(kinds):
        if kind not in _STATELESS:
            fields = text.per_layer_config[index] if checkpoint.config and hasattr(text, "per_layer_config") else text
            layer_format = replace(format, kv_dtype=KvDtype.AUTO) if index in format.full_layers else format
            caches.append(_layer_cache(_OLDER_NAMES.get(kind, kind), fields, layer_format))
    if not any(cache.token_bytes or cache.state_bytes for cache in caches):
        raise CannotSize("its config.json gives no layer a cache of its own")
    return caches


def _layer_types(checkpoint: Checkpoint) -> list[str]:
    text = checkpoint.text
    listed = getattr(text, "layer_types", None)
    if isinstance(listed, list) and 0 < len(listed) <= MAX_LAYERS:
        return list(map(str, listed))
    for name, value in vars(text).items():
        if value and _UNUSUAL_FIELD.search(name):
            raise CannotSize(f"its config.json has {name:.60}, and does not list the types of its layers")
    # Without transformers' defaults it is not known which layers a window applies to, so none is taken to have it.
    slides = checkpoint.config and optional_size(text, "sliding_window") and getattr(text, "use_sliding_window", True)
    return ["sliding_attention" if slides else "full_attention"] * size(text, "num_hidden_layers", "num_layers")


def _layer_cache(kind: str, fields: Any, format: CacheFormat) -> LayerCache:
    if kind == "full_attention":
        return LayerCache(_token_bytes(fields, format))
    if kind in _WINDOW_FIELDS:
        return LayerCache(_token_bytes(fields, format, prefix="swa_"), size(fields, _WINDOW_FIELDS[kind]))
    if kind == "indexed_attention" and optional_size(fields, "kv_lora_rank"):
        index_width = size(fields, "index_head_dim")
        return LayerCache(_token_bytes(fields, format) + index_width + index_width // _INDEX_GROUP * 4)
    if kind == "linear_attention":
        return LayerCache(state_bytes=_state_bytes(fields, format))
    if kind == "hybrid" and optional_size(fields, "mamba_d_ssm"):  # Falcon-H1 runs both side by side.
        return LayerCache(_token_bytes(fields, format), state_bytes=_state_bytes(fields, format))
    if kind == "conv":
        values = size(fields, "hidden_size") * (size(fields, "conv_L_cache") - 1)
        return LayerCache(state_bytes=values * format.value_bytes // format.ranks)
    raise CannotSize(f"it has layers of the type {kind!r:.60}")


def _token_bytes(fields: Any, format: CacheFormat, prefix: str = "") -> int:
    """Sizes one token in an attention layer. A field whose name has the `prefix` wins over the usual one."""
    latent = optional_size(fields, "kv_lora_rank")
    if latent:  # Multi-head latent attention (MLA) keeps one vector for all heads, and every rank has all of it.
        return format.head_bytes(latent + (optional_size(fields, "qk_rope_head_dim") or 0))
    heads = size(fields, "num_attention_heads")
    kv_heads = optional_size(fields, f"{prefix}num_key_value_heads", "num_key_value_heads")
    if kv_heads is None:
        for name, value in vars(fields).items():
            if value and _OTHER_KV_FIELD.search(name):
                raise CannotSize(f"its config.json has {name:.60} in place of num_key_value_heads")
    key_width = optional_size(fields, f"{prefix}head_dim", "head_dim", "kv_channels")
    key_width = key_width or math.ceil(size(fields, "hidden_size") / heads)
    value_width = optional_size(fields, f"{prefix}v_head_dim", "v_head_dim") or key_width
    rank_heads = math.ceil((kv_heads or heads) / format.ranks)
    return rank_heads * (format.head_bytes(key_width) + format.head_bytes(value_width))


def _state_bytes(fields: Any, format: CacheFormat) -> int:
    """Sizes the state of a Gated DeltaNet or a Mamba layer: its convolution's last inputs, and its matrices."""
    if optional_size(fields, "linear_num_value_heads"):
        key_width = size(fields, "linear_key_head_dim")
        inner = size(fields, "linear_num_value_heads") * size(fields, "linear_value_head_dim")
        channels = inner + 2 * size(fields, "linear_num_key_heads") * key_width
        kernel = size(fields, "linear_conv_kernel_dim")
        matrix_values = inner * key_width
    else:
        state_width = optional_size(fields, "mamba_d_state", "ssm_state_size", "state_size")
        if not state_width:
            raise CannotSize("its linear attention is neither Gated DeltaNet nor Mamba")
        inner = _mamba_width(fields)
        channels = inner + 2 * (optional_size(fields, "mamba_n_groups", "n_groups") or 0) * state_width
        kernel = size(fields, "mamba_d_conv", "conv_kernel")
        matrix_values = inner * state_width
    in_float32 = "float32" in (getattr(fields, name, None) for name in ("mamba_ssm_dtype", "mamba_ssm_cache_dtype"))
    matrix_bytes = matrix_values * (4 if in_float32 or format.float32_states else format.value_bytes)
    return (channels * (kernel - 1) * format.value_bytes + matrix_bytes) // format.ranks


def _mamba_width(fields: Any) -> int:
    heads = optional_size(fields, "mamba_num_heads")
    if heads:
        return heads * size(fields, "mamba_head_dim")
    return optional_size(fields, "mamba_d_ssm") or size(fields, "mamba_expand", "expand") * size(fields, "hidden_size")
