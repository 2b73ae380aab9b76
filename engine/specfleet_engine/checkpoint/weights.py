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
from specfleet_engine.checkpoint.tied_head import HEAD_WEIGHT, TABLE_WEIGHT, is_tied
from specfleet_engine.kernels.quantised import Quantised, Weight

_SAMPLE_STRIDE = 101
"""Every so many values of a tensor enter the fingerprint."""
_DAMAGED = "the file is damaged, so fetch or export it again"


def _open(path: Path) -> GgufModel | SafetensorsModel:
    if is_gguf(path):
        return GgufModel(GgufFile(path))
    config_path = path / "config.json"
    config = read_json(config_path) if config_path.exists() else {}
    offset_norms = str(config.get("model_type")).startswith("gemma")
    stored = SafetensorsModel(path, shard_names(path), find_format(config, config_path), offset_norms)
    if is_tied(config):
        stored.alias(TABLE_WEIGHT, HEAD_WEIGHT)  # A writer may keep either name of the pair.
    return stored


def _is_finite(tensor: torch.Tensor) -> bool:
    """The sum takes one pass and no memory. Only if it overflows or meets a NaN is each value tested."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


class Weights:
    """Reads the tensors in a model's folder or GGUF file, and hashes a sample of each for the fingerprint.

    It reads one tensor at a time, so that loading never holds a second copy of the model. It refuses damaged ones.
    """

    def __init__(self, folder: Path, dtype: torch.dtype, stored: SafetensorsModel | None = None) -> None:
        self.dtype = dtype
        self._folder = folder
        self._stored = stored or _open(folder)
        self._stored.check_tails()
        self._digest = hashlib.sha256(str(dtype).encode())

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """Reads a whole tensor in `dtype`, and refuses one of another shape."""
        tensor = self._read(name, shape, (slice(None),))
        if name.endswith("norm.weight") and not tensor.any():  # This finds a hole in the middle of a file.
            raise StartupError(f"{self._stored.locate(name)} is all zeros; {_DAMAGED}")
        return tensor

    def read_offset_norm(self, name: str, size: int) -> torch.Tensor:
        """Reads a norm's weights that are stored as offsets from 1, as Gemma's are. Returns 1 + offset, in float32."""
        return 1 + self._read(name, (size,), (slice(None),)).float()

    def read_part(self, name: str, shape: tuple[int, int], axis: int, start: int, size: int) -> torch.Tensor:
        """Reads `size` rows (axis 0) or columns (axis 1) of a matrix. Those past its end are zero."""
        end = min(start + size, shape[axis])
        # A shard that is all padding still reads one row or column, and then drops it.
        part = self._read(name, shape, (slice(None),) * axis + (slice(min(start, end - 1), end),))
        part = part.narrow(axis, 0, max(0, end - start))
        missing = size - part.shape[axis]
        return functional.pad(part, (0, missing) if axis else (0, 0, 0, missing))

    def read_quantised(self, name: str, outputs: int, inputs: int) -> Quantised | None:
        """Reads the matrix of the module `name`, if the checkpoint has it quantised."""
        matrix = self._stored.quantised(name, outputs, inputs)
        if matrix:
            self._check_and_hash(name, matrix)
        return matrix

    def read_expert(self, name: str, expert: int, *, experts: int, outputs: int, inputs: int) -> Weight:
        """Reads one expert's matrix, as [outputs, inputs], from a tensor that stacks all of a layer's.

        That is how gpt-oss keeps them: plain as [experts, inputs, outputs], or in MXFP4.
        """
        assert isinstance(self._stored, SafetensorsModel), "a GGUF file with experts is refused when it is opened"
        matrix = self._stored.quantised_expert(name, expert, (experts, outputs, inputs))
        if not matrix:
            return self._read(name, (experts, inputs, outputs), (slice(expert, expert + 1),))[0].T.contiguous()
        self._check_and_hash(name, matrix)
        return matrix

    def _check_and_hash(self, name: str, matrix: Quantised) -> None:
        if not matrix.finite:
            raise StartupError(f"{self._stored.locate(name)} has values that are not finite; {_DAMAGED}")
        for part in (matrix.codes, matrix.scales, matrix.zeros, matrix.order):
            self._hash(part)
        self._hash(matrix.levels, stride=1)

    def _read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> torch.Tensor:
        tensor = self._stored.plain(name, shape, where, self.dtype)
        if not _is_finite(tensor):
            if self.dtype == torch.float16 and _is_finite(self._stored.plain(name, shape, where, torch.float32)):
                raise StartupError(f"{self._stored.locate(name)} has values too large for float16; use bfloat16")
            raise StartupError(f"{self._stored.locate(name)} has values that are not finite; {_DAMAGED}")
        self._hash(tensor)
        return tensor

    def _hash(self, tensor: torch.Tensor | None, stride: int = _SAMPLE_STRIDE) -> None:
        if tensor is not None:
            self._digest.update(tensor.flatten()[::stride].float().numpy().tobytes())

    def fingerprint(self, config: object) -> str:
        """Returns a hash of the configuration, the dtype, and a sample of each tensor in the order of reading."""
        return hashlib.sha256(self._digest.digest() + repr(config).encode()).hexdigest()[:16]
