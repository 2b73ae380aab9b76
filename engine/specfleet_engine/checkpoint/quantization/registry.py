"""Picks the format that a config.json names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.quantization.awq import Awq
from specfleet_engine.checkpoint.quantization.base import Format, one_of
from specfleet_engine.checkpoint.quantization.bitsandbytes import BitsAndBytes
from specfleet_engine.checkpoint.quantization.compressed_tensors import CompressedTensors
from specfleet_engine.checkpoint.quantization.gptq import Gptq

_FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": BitsAndBytes,
}


def find_format(config: dict[str, Any], path: Path) -> Format | None:
    """Returns the reader for the config.json that was read from `path`, or None if the checkpoint is not quantised."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings:
        return None
    try:
        return _FORMATS[one_of(settings, "quant_method", tuple(_FORMATS))](settings)
    except ValueError as error:
        raise StartupError(f"the quantization_config in {path} is not supported: {error}") from error
    except (AttributeError, TypeError) as error:
        raise StartupError(f"the quantization_config in {path} has a field of the wrong type: {error}") from error
