"""Picks the format that a checkpoint's configuration names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import QUANT_FILE, read_json
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.multimodal import text_field, with_text_names
from specfleet_engine.checkpoint.quantization import modelopt
from specfleet_engine.checkpoint.quantization.awq import Awq
from specfleet_engine.checkpoint.quantization.base import Format, NotImplementedSetting, one_of
from specfleet_engine.checkpoint.quantization.bitsandbytes import BitsAndBytes
from specfleet_engine.checkpoint.quantization.compressed_tensors import CompressedTensors
from specfleet_engine.checkpoint.quantization.fp8 import Fp8
from specfleet_engine.checkpoint.quantization.gptq import Gptq
from specfleet_engine.checkpoint.quantization.mxfp4 import Mxfp4
from specfleet_engine.checkpoint.unsupported import UnsupportedModel

_FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": BitsAndBytes,
    "fp8": Fp8,
    "modelopt": modelopt.ModelOpt,
    "mxfp4": Mxfp4,
}
_STACKED_EXPERTS = "gpt_oss"
"""The `model_type` that keeps a layer's experts in one tensor. MXFP4 is read only so, and no other format is."""


def find_format(config: dict[str, Any], path: Path) -> Format | None:
    """Returns the reader for the config.json that was read from `path`, or None if the checkpoint is not quantised."""
    settings, place = find_settings(config, path)
    if not settings:
        return None
    with _explained(place):
        method = one_of(settings, "quant_method", tuple(_FORMATS))
        format = _FORMATS[method](settings)
        has_stacks = config.get("model_type") == _STACKED_EXPERTS
        if has_stacks and method != "mxfp4":
            raise NotImplementedSetting(f"a {_STACKED_EXPERTS} model must be plain or in mxfp4, not in {method}")
        if method == "mxfp4" and not has_stacks:
            raise NotImplementedSetting(f"mxfp4 is read only in a {_STACKED_EXPERTS} model")
    return format


def find_settings(config: dict[str, Any], path: Path) -> tuple[dict[str, Any] | None, str]:
    """Returns what a checkpoint says of its quantisation, and for messages, where it says so.

    As in vLLM, config.json wins over Model Optimizer's own file.
    """
    settings = text_field(config, "quantization_config") or config.get("compression_config")
    place = f"the quantization_config in {path}"
    if config.get("quantization") and not (isinstance(settings, dict) and "quant_method" in settings):
        raise StartupError(
            f"{path} has quantization = {config['quantization']!r:.80}, as MLX writes it;"
            f" the supported formats are {', '.join(_FORMATS)}"
        )
    if settings:
        with _explained(place):
            return with_text_names(modelopt.unwrap(settings) if modelopt.wrote(settings) else settings), place
    quant_path = path.with_name(QUANT_FILE)
    check_not_pointer(quant_path)
    if not quant_path.exists():
        return None, place
    with _explained(str(quant_path)):
        return with_text_names(modelopt.unwrap(read_json(quant_path))), str(quant_path)


@contextmanager
def _explained(place: str) -> Iterator[None]:
    """Turns a format's errors into those of a start. Only for what is sound but not implemented may vLLM do better."""
    try:
        yield
    except NotImplementedSetting as error:
        raise UnsupportedModel(f"{place} is not supported: {error}") from error
    except ValueError as error:
        raise StartupError(f"{place} is not valid: {error}") from error
    except (AttributeError, TypeError) as error:
        raise StartupError(f"{place} has a field of the wrong type: {error}") from error
