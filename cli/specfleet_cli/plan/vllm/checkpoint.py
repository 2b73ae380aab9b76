"""What the config.json of any model says, read by transformers where it knows the architecture."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig

from specfleet_api.settings import StartupError
from specfleet_cli.plan.errors import CannotSize, PlanError
from specfleet_engine.checkpoint.hub import fetch_config_files, find_local, is_gguf, names_gguf, read_json
from specfleet_engine.checkpoint.multimodal import text_field
from specfleet_engine.checkpoint.quantization.registry import find_settings
from specfleet_engine.models.model_kind import head_kind

MAX_LAYERS = 1000
_LENGTH_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_STRETCHING_ROPE_TYPES = ("linear", "dynamic")
"""With these, vLLM multiplies the model's length by the factor."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's configuration. None of the model's own code has run."""

    remote: str | None
    """Its hub id or URL. None if the folder is all that there is."""
    folder: Path
    data: dict[str, Any]
    """config.json as it is written."""
    config: PreTrainedConfig | None
    """None if transformers does not know the architecture."""
    text: Any
    """The fields of the language model, as attributes."""
    quantization: dict[str, Any] | None
    is_head: bool
    """Whether it is a trained head, which can only be a draft."""

    @property
    def stored_dtype(self) -> str:
        return str(text_field(self.data, "dtype") or text_field(self.data, "torch_dtype"))

    @property
    def rope(self) -> dict[str, Any]:
        rope = getattr(self.text, "rope_parameters", None) or getattr(self.text, "rope_scaling", None)
        return rope if isinstance(rope, dict) else {}

    @property
    def max_positions(self) -> int | None:
        """The longest request that vLLM allows, or None if the config does not say."""
        lengths = [length for name in _LENGTH_FIELDS if (length := optional_size(self.text, name))]
        if not lengths:
            return None
        rope_type = self.rope.get("rope_type", self.rope.get("type"))
        stretches = rope_type in _STRETCHING_ROPE_TYPES and "gemma3" not in str(self.data.get("model_type"))
        factor = self.rope.get("factor") if stretches else None
        return int(min(lengths) * factor) if isinstance(factor, int | float) and 0 < factor < 1e6 else min(lengths)

    @property
    def default_max_len(self) -> int | None:
        """The longest request without `maxModelLen`. Under LongRoPE, vLLM keeps to the original length."""
        if self.rope.get("rope_type") == "longrope":
            return optional_size(self.text, "original_max_position_embeddings") or self.max_positions
        return self.max_positions


def read_checkpoint(model: str, revision: str | None, folder: Path | None) -> Checkpoint:
    """Reads a model's configuration, from `folder` if the user gave one, and downloads no weights."""
    is_remote = not folder and not find_local(model)
    if not folder and names_gguf(model):
        raise PlanError(f"{model} is GGUF, and under vLLM only safetensors weights are loaded")
    folder = folder or fetch_config_files(model, revision)
    if is_gguf(folder):
        raise PlanError(f"{folder} is GGUF, and under vLLM only safetensors weights are loaded")
    path = folder / "config.json"
    data = read_json(path)
    quantization, _ = find_settings(data, path)
    # The speculators library keeps a head's layer one level down, as a multimodal model does its language model.
    inner = next(
        (data[key] for key in ("text_config", "llm_config", "transformer_layer_config") if data.get(key)), data
    )
    if not isinstance(inner, dict):
        raise PlanError(f"the language model's fields in {path} must be an object, not {inner!r:.60}")
    _check_limits(data, path)
    config = _parse(data, path)
    return Checkpoint(
        remote=model if is_remote else None,
        folder=folder,
        data=data,
        config=config,
        text=config.get_text_config() if config else SimpleNamespace(**inner),
        quantization=quantization,
        is_head=_is_head(data, path),
    )


def optional_size(fields: Any, *names: str) -> int | None:
    """Returns the first of these fields that is a positive whole number."""
    values = (getattr(fields, name, None) for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def size(fields: Any, *names: str) -> int:
    """Is `optional_size`, for a field without which nothing can be sized."""
    value = optional_size(fields, *names)
    if value is None:
        raise CannotSize(f"its config.json has no positive whole number as {names[0]}")
    return value


def _check_limits(fields: dict[str, Any], path: Path) -> None:
    """Refuses more layers than any model has, since transformers would build an object for each."""
    for name, value in fields.items():
        if isinstance(value, dict):
            _check_limits(value, path)
        elif type(value) is int and value > MAX_LAYERS and name.endswith(("layers", "n_layer", "depth")):
            raise PlanError(f"{path} has {name} = {value}, and a plan allows at most {MAX_LAYERS}")


def _parse(data: dict[str, Any], path: Path) -> PreTrainedConfig | None:
    """Has transformers fill in the defaults. A model may have a `model_type` of its own, but a known class."""
    model_type = data.get("model_type")
    config_class: type[PreTrainedConfig] | None
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[model_type]
    else:
        names = data.get("architectures")
        name = str(names[0]) if isinstance(names, list) and names else ""
        model_class = getattr(transformers, name, None) if name.endswith("ForCausalLM") else None
        config_class = getattr(model_class, "config_class", None)
    if config_class is None:
        return None
    fields = {key: value for key, value in data.items() if key not in ("quantization_config", "model_type")}
    try:
        config: PreTrainedConfig = config_class.from_dict(json.loads(json.dumps(fields), object_hook=_special_float))
    except Exception as error:  # transformers raises several kinds of error for a bad field.
        raise PlanError(f"{path} is not a usable configuration: {' '.join(str(error).split()):.300}") from error
    return config


def _special_float(fields: dict[str, Any]) -> object:
    """transformers writes infinity, which JSON lacks, as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if "__float__" in fields else fields


def _is_head(data: dict[str, Any], path: Path) -> bool:
    try:
        return head_kind(data, path) is not None
    except StartupError:  # It is a kind of head that the bundled engine does not run.
        return True
