"""Finds the language model in a multimodal checkpoint, such as Gemma 3's, under the names that it has alone."""

import re
from typing import Any

# A dot may be escaped, since a `quantization_config` also names modules by regular expressions.
_HEAD = re.compile(r"(model\\?\.)?language_model\\?\.lm_head")
_DECODER = re.compile(r"(model\\?\.)?language_model(\\?\.model)?")
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


def text_name(name: str) -> str:
    """Returns the name, or the pattern of names, that a tensor or a module has in a model for text alone.

    `language_model.model.norm` and `model.language_model.norm` both become `model.norm`.
    """
    return _DECODER.sub("model", _HEAD.sub("lm_head", name))


def with_text_names(settings: Any) -> Any:
    """Applies `text_name` to every string in a `quantization_config`."""
    if isinstance(settings, dict):
        return {text_name(key): with_text_names(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [with_text_names(value) for value in settings]
    return text_name(settings) if isinstance(settings, str) else settings


def is_vision(name: str) -> bool:
    """Returns whether a tensor serves only for images."""
    return bool(_VISION.match(name))


def text_field(config: dict[str, Any], key: str) -> Any:
    """Returns a field of a config.json, or else that of its `text_config`, or else None."""
    text_config = config.get("text_config")
    if config.get(key) is None and isinstance(text_config, dict):
        return text_config.get(key)
    return config.get(key)
