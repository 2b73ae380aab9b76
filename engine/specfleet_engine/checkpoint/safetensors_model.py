"""A model's safetensors files, plain or in one of the quantised formats."""

import json
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.hub import INDEX
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer
from specfleet_engine.checkpoint.multimodal import is_vision, text_name
from specfleet_engine.checkpoint.quantization import mxfp4
from specfleet_engine.checkpoint.quantization.base import FLOATS, Format
from specfleet_engine.checkpoint.zero_tail import Extent, check_tail
from specfleet_engine.kernels.quantised import Quantised

_HINT = "; if the checkpoint is quantised, its config.json needs a quantization_config that says how"
_ROWS_AT_ONCE = 1024


def _missing_file_advice(folder: Path) -> str:
    if (folder / INDEX).exists():
        return f"{INDEX} names it, so the download may be incomplete"
    if len(list(folder.glob("[!.]*.safetensors"))) > 1:
        return f"its several safetensors files need a {INDEX}"
    return "only safetensors weights are loaded, under either runtime, since a .bin or .pt file is a pickle"


def check_present(folder: Path, shards: list[str]) -> None:
    """Refuses a folder that lacks one of these files, or has only a pointer to it."""
    for path in (folder / name for name in shards):
        check_not_pointer(path)
        if not path.is_file():
            raise StartupError(f"{folder} has no {path.name}; {_missing_file_advice(folder)}")


def _extents(path: Path, offset_norms: bool) -> list[Extent]:
    """Reads where each tensor lies, which the library does not tell. It has checked the header by now."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    extents = []
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        may_be_zero = is_vision(name) or (offset_norms and name.endswith("norm.weight"))
        extents.append(Extent(name, tuple(entry["shape"]), data_start + start, end - start, may_be_zero))
    return extents


class SafetensorsModel:
    """Reads tensors by name from a set of safetensors files. `format` decodes the modules that are quantised.

    A multimodal checkpoint's language model is read under the names that it would have alone. `offset_norms` says that
    the norms' weights are offsets from 1.
    """

    def __init__(self, folder: Path, shards: list[str], format: Format | None, offset_norms: bool = False) -> None:
        self._offset_norms = offset_norms
        self._folder = folder
        self._format = format
        self._files: dict[str, Path] = {}
        """The file that holds each tensor."""
        self._stored_names: dict[str, str] = {}
        """What the file calls each tensor."""
        check_present(folder, shards)
        for path in (folder / name for name in shards):
            try:
                with safe_open(path, "pt") as file:
                    stored_names = {text_name(name): name for name in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}, which may be a cut-short download: {error}") from error
            self._stored_names |= stored_names
            self._files |= dict.fromkeys(stored_names, path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def alias(self, name: str, stored_name: str) -> None:
        """Lets the tensor `stored_name` be read as `name` too, if the files have only the former."""
        if name not in self and stored_name in self:
            self._files[name] = self._files[stored_name]
            self._stored_names[name] = self._stored_names[stored_name]

    def locate(self, name: str) -> str:
        """Names a tensor and its file, for a message. A quantised weight is named by its module."""
        if name in self:
            return f"{self._stored_names[name]} in {self._files[name]}"
        module = name.removesuffix(".weight")
        prefixes = (f"{module}.", f"{module}_")
        paths = {str(path) for stored_name, path in self._files.items() if stored_name.startswith(prefixes)}
        return f"{module} in {' or '.join(sorted(paths))}"

    def check_tails(self) -> None:
        """Refuses a file that ends in zeros."""
        for path in dict.fromkeys(self._files.values()):
            check_tail(path, _extents(path, self._offset_norms))

    def are_equal(self, name: str, other_name: str) -> bool:
        """Returns whether two matrices have the same values, whatever their dtypes."""
        first = self._view(name, None)
        second = self._view(other_name, None)
        if first.shape != second.shape or first.dim() != 2:
            return False
        pairs = zip(first.split(_ROWS_AT_ONCE), second.split(_ROWS_AT_ONCE), strict=True)
        return all(torch.equal(rows.float(), other_rows.float()) for rows, other_rows in pairs)

    def get(self, name: str, dtypes: Collection[torch.dtype], shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """Returns a copy of a tensor as it is stored."""
        tensor = self._view(name, shape)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, but config.json calls for {' or '.join(map(str, dtypes))}")
        return tensor.clone()

    def plain(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], dtype: torch.dtype) -> torch.Tensor:
        """Returns the slice `where` of a tensor in `dtype`.

        A quantised matrix is dequantised, because embeddings and routers are always used as plain values.
        """
        module = name.removesuffix(".weight")
        quantised = self.quantised(module, *shape) if len(shape) == 2 else None
        if quantised:
            return quantised.values()[where].to(dtype)
        if self._format and len(shape) == 2 and self._format.storage(module) and not self._is_plain(name):
            raise StartupError(
                f"the weights in {self._folder} lack {module}.{self._format.markers[0]}, which config.json calls for"
            )
        if name not in self and any(f"{module}.{last}" in self for last in ("qweight", "weight_packed")):
            raise StartupError(f"the weights in {self._folder} lack {name}{_HINT}")
        stored = self._view(name, shape)
        if stored.dtype not in FLOATS:
            raise StartupError(f"{name} in {self._folder} is {stored.dtype}{_HINT}")
        return stored[where].to(dtype, copy=True)

    def is_quantised(self, module: str) -> bool:
        return self._format is not None and any(f"{module}.{marker}" in self for marker in self._format.markers)

    def quantised(self, module: str, outputs: int, inputs: int) -> Quantised | None:
        """Returns a module's codes and scales, or None if it is stored as plain values."""
        if not self._format or not self.is_quantised(module):
            return None
        try:
            return self._format.read(self, module, outputs, inputs)
        except (ValueError, KeyError, TypeError) as error:
            cause = f"its state lacks {error}" if isinstance(error, KeyError) else error
            raise StartupError(f"cannot read {module} in {self._folder}: {cause}") from error

    def quantised_expert(self, name: str, expert: int, shape: tuple[int, int, int]) -> Quantised | None:
        """Returns one matrix of a stack of [experts, outputs, inputs] in MXFP4, or None if the stack is plain."""
        if f"{name}_blocks" not in self:
            return None
        if not isinstance(self._format, mxfp4.Mxfp4):
            raise StartupError(f"the weights in {self._folder} lack {name}{_HINT}")
        experts, outputs, inputs = shape
        if inputs % mxfp4.BLOCK:
            raise StartupError(f"{self.locate(name)} cannot be MXFP4 with the {inputs} inputs that config.json gives")
        groups = inputs // mxfp4.BLOCK
        blocks = self._view(f"{name}_blocks", (experts, outputs, groups, mxfp4.BLOCK // 2))
        exponents = self._view(f"{name}_scales", (experts, outputs, groups))
        if blocks.dtype != torch.uint8 or exponents.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise StartupError(f"{self.locate(name)} has {blocks.dtype} and {exponents.dtype}, but MXFP4 is in bytes")
        return mxfp4.decode(blocks[expert], exponents[expert])

    def _is_plain(self, name: str) -> bool:
        """Returns whether a matrix holds plain values, as a quantiser may leave it without saying so in the config."""
        if name not in self:
            return False
        tensor = self._view(name, None)
        # bitsandbytes may label its codes as floats, but it keeps them in one column.
        return tensor.dtype in FLOATS and tensor.shape[1:] != (1,)

    def _view(self, name: str, shape: tuple[int, ...] | None) -> torch.Tensor:
        """Returns a tensor that keeps its file memory-mapped, so callers copy what they keep."""
        if name not in self._files:
            raise StartupError(f"the weights in {self._folder} lack {name}, which config.json calls for")
        with safe_open(self._files[name], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(self._stored_names[name])
        if shape is not None and tensor.shape != shape:
            raise StartupError(f"{name} in {self._folder} is {list(tensor.shape)}, but config.json gives {list(shape)}")
        return tensor
