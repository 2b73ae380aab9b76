"""Reads a model's weights. Only safetensors and GGUF are read, and no code of the model's runs."""

import hashlib
from pathlib import Path

import torch
from torch.nn import functional

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.gguf_file import GgufFile
from specfleet_engine.checkpoint.gguf_model import GgufModel
from specfleet_engine.checkpoint.hub import is_gguf, read_json, shard_names
from specfleet_engine.checkpoint.quantization.registry import find_format
from specfleet_engine.checkpoint.safetensors_model import SafetensorsModel
from specfleet_engine.kernels.quantised import Quantised


def _open(path: Path) -> GgufModel | SafetensorsModel:
    if is_gguf(path):
        return GgufModel(GgufFile(path))
    format = find_format(read_json(config), config) if (config := path / "config.json").exists() else None
    return SafetensorsModel(path, shard_names(path), format)


class Weights:
    """Reads one tensor at a time, so that loading never holds a second copy of the model."""

    def __init__(self, folder: Path, dtype: torch.dtype, stored: SafetensorsModel | None = None) -> None:
        """`folder` is what `fetch` gives."""
        self._folder, self.dtype, self._stored = folder, dtype, stored or _open(folder)
        self._digest = hashlib.sha256(str(dtype).encode())

    def read(self, name: str, *shape: int) -> torch.Tensor:
        return self._read(name, shape, (slice(None),))

    def read_part(self, name: str, shape: tuple[int, int], axis: int, start: int, size: int) -> torch.Tensor:
        """`size` rows or columns of a matrix. Those past its end are zero."""
        end = min(start + size, shape[axis])
        part = self._read(name, shape, (slice(None),) * axis + (slice(min(start, end - 1), end),))
        part = part.narrow(axis, 0, max(0, end - start))
        return functional.pad(part, (0, 0) * (1 - axis) + (0, size - part.shape[axis]))

    def read_quantised(self, name: str, outputs: int, inputs: int) -> Quantised | None:
        """The matrix of the module `name`, if the checkpoint has it quantised."""
        if coded := self._stored.quantised(name, outputs, inputs):
            if not coded.finite:
                raise StartupError(f"{name} in {self._folder} has values that are not finite, so it is damaged")
            for part in (coded.codes, coded.scales, coded.zeros, coded.order):
                self._sample(part)
            self._sample(coded.levels, 1)
        return coded

    def _read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> torch.Tensor:
        self._sample(tensor := self._stored.plain(name, shape, where, self.dtype))
        return tensor

    def _sample(self, tensor: torch.Tensor | None, step: int = 101) -> None:
        if tensor is not None:
            self._digest.update(tensor.flatten()[::step].float().numpy().tobytes())

    def fingerprint(self, config: object) -> str:
        """Of the configuration, the dtype and an even sample of every tensor read so far."""
        return hashlib.sha256(self._digest.digest() + repr(config).encode()).hexdigest()[:16]
