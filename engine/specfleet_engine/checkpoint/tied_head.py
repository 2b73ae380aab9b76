"""Checks `tie_word_embeddings` against the weights, since fine-tuning can part the two and leave the field true."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import shard_names
from specfleet_engine.checkpoint.multimodal import text_field
from specfleet_engine.checkpoint.quantization.base import HEAD, Format
from specfleet_engine.checkpoint.safetensors_model import SafetensorsModel

TABLE_WEIGHT = "model.embed_tokens.weight"
HEAD_WEIGHT = f"{HEAD}.weight"


def is_tied(config: dict[str, Any]) -> bool:
    """Returns whether a config.json ties the LM head to the table. If it does not say, its `model_type` decides."""
    tied = text_field(config, "tie_word_embeddings")
    model_type = str(config.get("model_type"))
    if tied is None and model_type in CONFIG_MAPPING:
        tied = getattr(CONFIG_MAPPING[model_type](), "tie_word_embeddings", False)
    return bool(tied)


def has_own_head(folder: Path, format: Format | None) -> bool:
    """Returns whether the weights hold an LM head that differs from the embedding table. transformers then uses it.

    False if the weights are not at hand, as for a plan. Loading reports whatever is wrong with them.
    """
    try:
        stored = SafetensorsModel(folder, shard_names(folder), format)
    except StartupError:
        return False
    if stored.is_quantised(HEAD):
        return True
    return HEAD_WEIGHT in stored and TABLE_WEIGHT in stored and not stored.are_equal(HEAD_WEIGHT, TABLE_WEIGHT)
