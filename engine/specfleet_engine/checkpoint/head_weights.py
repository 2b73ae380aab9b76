"""Reads a trained head's tensors."""

from pathlib import Path

import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import MEDUSA_FILE, shard_names
from specfleet_engine.checkpoint.quantization.base import FLOATS
from specfleet_engine.checkpoint.safetensors_model import SafetensorsModel
from specfleet_engine.checkpoint.weights import Weights

_CONVERT = (
    'python -c "import sys, torch, safetensors.torch as s; s.save_file({k: v.contiguous().clone() for k, v in'
    " torch.load(sys.argv[1], 'cpu', weights_only=True).items()}, 'model.safetensors')\" FILE"
)


def _files(folder: Path) -> list[str]:
    if (folder / MEDUSA_FILE).exists():
        return [MEDUSA_FILE]
    if not any(folder.glob("model*.safetensors*")):
        raise StartupError(
            f"the head in {folder} has no model.safetensors, and a .bin or .pt file is a pickle, which is never loaded."
            f" If you trust it, convert it in a folder with its config.json, and name that as the draft: {_CONVERT}"
        )
    return shard_names(folder)


class HeadWeights(Weights):
    """The weights of a trained head. Published layouts differ, so `name in weights` tells what is there."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._tensors = SafetensorsModel(folder, _files(folder), None)
        super().__init__(folder, dtype, self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def find_module(self, *names: str) -> str:
        """Returns the name by which this checkpoint knows a module. If it has none of them, that is the first."""
        return next((name for name in names if f"{name}.weight" in self), names[0])

    def read_ids(self, name: str, count: int, vocabulary: int, offsets: bool = False) -> torch.Tensor:
        """Reads the target's token id for each of the head's `count` ids.

        With `offsets`, the checkpoint stores target_id - head_id.
        """
        ids = self._as_stored(name, (torch.int64, torch.int32), (count,)).long()
        if offsets:
            ids += torch.arange(count)
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise StartupError(
                f"the head's {name} gives ids from {ids.min()} to {ids.max()}, and the target has {vocabulary};"
                " it was trained for another target"
            )
        return ids

    def rows(self, name: str) -> int:
        """Returns how many rows a matrix has in the checkpoint."""
        return len(self._as_stored(name, FLOATS))

    def _as_stored(
        self, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...] | None = None
    ) -> torch.Tensor:
        try:
            return self._tensors.get(name, dtypes, shape)
        except ValueError as error:
            raise StartupError(f"cannot read the head in {self._folder}: {error}") from error
