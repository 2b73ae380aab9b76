"""Tells a text generator from the checkpoints that share its `model_type`: trained heads, embedders and scorers."""

import json
import re
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import MODULES_FILE
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.unsupported import UnsupportedModel

_OTHER_HEADS = {"dspark": "DSpark", "peagle": "P-EAGLE", "eagle4": "EAGLE-4", "eagle": "EAGLE-1 or EAGLE-2"}
"""The heads that cannot run, by the first of these words that is in the name of their class."""
_DFLASH_CLASSES = ("", "DFlashDraftModel", "DFlashSpeculator")
_OTHER_TASKS = {
    r"Reward|RM$|Classification$|ForScore|ValueHead": "a reward model or classifier",
    r"QuestionAnswering$": "a model that marks answers in a text",
    r"Embedding|Model$": "an embedding model",
}
"""What a checkpoint is, by the name of its class. A bare `LlamaModel` has no LM head."""


def head_kind(data: dict[str, Any], path: Path) -> str | None:
    """Returns the kind of trained head that a config.json describes, or None for a model. Refuses other heads."""
    kind = str(data.get("speculators_model_type") or _guess_head_kind(data))
    if kind not in ("", "eagle3", "dflash", "medusa"):
        name = _OTHER_HEADS.get(kind, kind)
        raise UnsupportedModel(
            f"{path} describes a head of the kind {name!r:.80}; only EAGLE-3, DFlash and Medusa are supported"
        )
    return kind or None


def check_generates_text(data: dict[str, Any], path: Path) -> None:
    """Refuses a model that was trained to embed or to score. Its weights might load, and would write nonsense."""
    remedy = "only models that generate text are supported"
    classes = _classes(data)
    if not (any(re.search(r"ForCausalLM|LMHeadModel", name) for name in classes) or _is_custom_generator(data)):
        for name in classes:
            for pattern, task in _OTHER_TASKS.items():
                if re.search(pattern, name):
                    raise StartupError(f"{path} describes {task} ({name:.80}); {remedy}")
    modules = path.with_name(MODULES_FILE)
    if _has_pooling(modules):
        raise StartupError(f"{modules} describes an embedding model of sentence-transformers; {remedy}")


def _is_custom_generator(data: dict[str, Any]) -> bool:
    """Returns whether a model that transformers lacks brings code to generate. It may have any name, as ChatGLM has."""
    auto_map = data.get("auto_map")
    is_custom = str(data.get("model_type")) not in CONFIG_MAPPING
    return is_custom and isinstance(auto_map, dict) and "AutoModelForCausalLM" in auto_map


def _guess_head_kind(data: dict[str, Any]) -> str:
    """Returns an empty string for a model."""
    classes = " ".join(_classes(data))
    lowered = classes.lower()
    if "dflash_config" in data or data.get("model_type") == "dflash" or "dflash" in lowered:
        # Its successors keep its fields and its tensors, and add more. Only the class tells them apart.
        return "dflash" if classes in _DFLASH_CLASSES else classes
    other = next((word for word in _OTHER_HEADS if word in lowered), "")
    if "eagle3" in lowered or ("draft_vocab_size" in data and other in ("", "eagle")):
        return "eagle3"
    # With attention fields, it is a whole model that has Medusa's heads beside its own weights.
    if data.get("model_type") == "medusa" or ("medusa_num_heads" in data and "num_attention_heads" not in data):
        return "medusa"
    return other


def _classes(data: dict[str, Any]) -> list[str]:
    listed = data.get("architectures") or []
    return [str(name) for name in (listed if isinstance(listed, list) else [listed])]


def _has_pooling(path: Path) -> bool:
    """Returns whether a list of modules pools the tokens' states. Such a model's class may still be a causal LM's."""
    check_not_pointer(path)
    if not path.exists():
        return False
    try:
        return any(module["type"].endswith(".Pooling") for module in json.loads(path.read_bytes()))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read {path}, which must list modules that each have a type: {error}") from error
