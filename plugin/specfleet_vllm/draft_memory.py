"""Estimates the room for KV that a draft takes from the target."""

from pathlib import Path
from typing import Any

import huggingface_hub

_KEYS_AND_VALUES = 2


def draft_kv_share(vllm_config: Any, kv_cache_config: Any) -> float | None:
    """1 - the tokens that the KV pool holds / those that it would hold without the draft's weights and KV.

    None if there is no separate draft, or its size cannot be found. It only feeds a metric, so it never raises.
    """
    speculation = vllm_config.speculative_config
    if speculation.method in ("ngram", "mtp"):  # an MTP head lies in the target's checkpoint
        return None
    try:
        cache = vllm_config.cache_config
        target = vllm_config.model_config
        draft = speculation.draft_model_config
        value_bytes = 1 if "8" in cache.cache_dtype else target.dtype.itemsize
        target_token_bytes = _token_values(target) * value_bytes
        draft_token_bytes = _token_values(draft) * value_bytes
        # A block holds the layers of one group.
        tokens = kv_cache_config.num_blocks * cache.block_size / len(kv_cache_config.kv_cache_groups)
        draft_bytes = tokens * draft_token_bytes + _weight_bytes(draft, vllm_config.load_config.download_dir)
        return float(draft_bytes / (draft_bytes + tokens * target_token_bytes))
    except (AttributeError, TypeError, ValueError, OSError, ZeroDivisionError):
        return None


def _token_values(model: Any) -> int:
    """The numbers in one token's KV, over all ranks."""
    per_layer = model.get_head_size() * (1 if model.use_mla else _KEYS_AND_VALUES * model.get_total_num_kv_heads())
    return int(model.get_total_num_hidden_layers() * per_layer)


def _weight_bytes(model: Any, download_dir: str | None) -> int:
    """The size of its files, which vLLM has downloaded by now."""
    folder = model.model
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(
            folder,
            revision=model.revision,
            cache_dir=download_dir,
            local_files_only=True,
            allow_patterns="*.safetensors",
        )
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
