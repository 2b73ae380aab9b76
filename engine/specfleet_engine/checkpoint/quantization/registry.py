"""Picks the format that a config.json names."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import QUANT_FILE, read_json
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.multimodal import text_field, with_text_names
from specfleet_engine.checkpoint.quantization.awq import Awq
from specfleet_engine.checkpoint.quantization.base import Format, one_of
from specfleet_engine.checkpoint.quantization.bitsandbytes import BitsAndBytes
from specfleet_engine.checkpoint.quantization.compressed_tensors import CompressedTensors
from specfleet_engine.checkpoint.quantization.gptq import Gptq
from specfleet_engine.checkpoint.quantization.mxfp4 import Mxfp4

_FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": BitsAndBytes,
    "mxfp4": Mxfp4,
}


def find_format(config: dict[str, Any], path: Path) -> Format | None:
    """Returns the reader for the config.json that was read from `path`, or None if the checkpoint is not quantised."""
    settings = with_text_names(text_field(config, "quantization_config") or config.get("compression_config"))
    if not settings:
        _check_no_other_format(config, path)
        return None
    try:
        return _FORMATS[one_of(settings, "quant_method", tuple(_FORMATS))](settings)
    except ValueError as error:
        raise StartupError(f"the quantization_config in {path} is not supported: {error}") from error
    except (AttributeError, TypeError) as error:
        raise StartupError(f"the quantization_config in {path} has a field of the wrong type: {error}") from error


def _check_no_other_format(config: dict[str, Any], path: Path) -> None:
    """Refuses the formats that are declared elsewhere than in `quantization_config`, and so would pass for plain."""
    supported = f"the supported formats are {', '.join(_FORMATS)}"
    if config.get("quantization"):
        raise StartupError(f"{path} has quantization = {config['quantization']!r:.80}, as MLX writes it; {supported}")
    quant_path = path.with_name(QUANT_FILE)
    check_not_pointer(quant_path)
    if not quant_path.exists():
        return
    data = read_json(quant_path)
    settings = data.get("quantization", data)
    if not isinstance(settings, dict) or "quant_algo" not in settings:
        raise StartupError(f"{quant_path} must name the format of the weights in quantization.quant_algo")
    if settings["quant_algo"] is not None:  # Otherwise only the KV cache has scales, and those are ignored.
        raise StartupError(
            f"{quant_path} says that the weights are Model Optimizer's {settings['quant_algo']!r:.80}; {supported}"
        )
