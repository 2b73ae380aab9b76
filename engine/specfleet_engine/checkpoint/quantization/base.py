"""What the formats that are kept in safetensors have in common."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Protocol

import torch

from specfleet_engine.checkpoint.quantization.storage import Storage
from specfleet_engine.kernels.quantised import Quantised

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WORDS = (torch.int32,)
"""The dtype of a tensor into which several codes are packed."""
HEAD = "lm_head"


class NotImplementedSetting(ValueError):
    """A setting may well be sound, but names a variant of its format that is not read."""


class Tensors(Protocol):
    """A checkpoint's tensors, by name."""

    def __contains__(self, name: str) -> bool: ...

    def get(self, name: str, dtypes: Collection[torch.dtype], shape: tuple[int, ...] | None = None) -> torch.Tensor:
        """Refuses a tensor that is missing, or of another dtype or shape."""


class Format(Protocol):
    """Reads one format of quantised checkpoint.

    It is built from the `quantization_config`, and raises `ValueError` for what it cannot read.
    """

    @property
    def markers(self) -> tuple[str, ...]:
        """The last parts of the names of tensors, of which a quantised module has one and a plain module none."""

    def storage(self, module: str) -> Storage | None:
        """Returns how the configuration says that a module is quantised, or None if it is left plain."""

    def read(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> Quantised:
        """Reads a module's matrix, which is [outputs, inputs]."""


def one_of(settings: dict[str, Any], key: str, allowed: tuple[Any, ...], default: Any = None) -> Any:
    """Reads a setting that must have one of the `allowed` values. Letter case does not matter."""
    value = settings.get(key)
    if value is None:
        value = default
    elif isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        error = NotImplementedSetting if isinstance(value, str | int) else ValueError
        raise error(f"{key} is {value!r:.80}, and must be {' or '.join(map(repr, allowed))}")
    return allowed[allowed.index(value)]


def group_size(settings: dict[str, Any], default: int | None = None) -> int | None:
    """Reads how many inputs share a scale. Returns None for -1, which means a whole row."""
    size = settings.get("group_size", default)
    if type(size) is not int or (size < 1 and size != -1):
        raise ValueError(f"group_size is {size!r:.80}, and must be positive or -1")
    return None if size == -1 else size


def block_size(settings: dict[str, Any], key: str) -> tuple[int, int]:
    """Reads how many outputs and how many inputs share a scale."""
    block = settings.get(key)
    if not isinstance(block, list) or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        raise ValueError(f"{key} must be two positive numbers, not {block!r:.80}")
    return block[0], block[1]


def names(settings: dict[str, Any], key: str) -> list[str]:
    """Reads a setting that lists names of modules."""
    listed = settings.get(key) or []
    if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
        raise ValueError(f"{key} must be a list of names, not {listed!r:.80}")
    return listed


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{text!r:.80} is no regular expression: {error}") from error


class LeftOut:
    """The modules that `modules_to_not_convert` leaves plain, by the rules of transformers.

    An entry is the end of a module's name, or a regular expression for the module or for one that holds it.
    """

    def __init__(self, listed: list[str]) -> None:
        self._endings = tuple(listed)
        choices = "|".join(pattern(name).pattern for name in listed)
        self._start = pattern(rf"(?:{choices})(?:(?<=\.)|(?=\.|$))") if listed else None

    def __contains__(self, module: str) -> bool:
        return module.endswith(self._endings) or bool(self._start and self._start.match(module))


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Splits [rows, words] of int32 into [rows, words * 32 / bits] unsigned fields, lowest bits first, as uint8."""
    fields = words.flatten().view(torch.uint8).view(len(words), -1)
    return fields if bits == 8 else torch.stack([fields & 15, fields >> 4], dim=2).flatten(1)


def signed(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """Returns unsigned fields minus 2 ** (bits - 1), as int8."""
    return (fields - (1 << (bits - 1))).contiguous().view(torch.int8)


def assemble(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    storage: Storage,
    groups: torch.Tensor | None = None,
) -> Quantised:
    """Builds a matrix from `codes` of [outputs, inputs], and `scales` and `zeros` of [outputs, groups].

    `groups` gives each input's group. The columns are sorted by it, so that a group's inputs are neighbours.
    """
    inputs = codes.shape[1]
    size = storage.group or inputs
    consecutive = torch.arange(inputs) // size
    order = None
    if groups is not None and not torch.equal(groups.long(), consecutive):
        sorted_groups, order = groups.long().sort(stable=True)
        if not torch.equal(sorted_groups, consecutive):
            raise ValueError(f"its g_idx does not put {size} inputs into each group")
        codes = codes[:, order]
    zeros = zeros if zeros is not None and zeros.any() else None
    return replace(Quantised.in_groups(codes, scales, size, storage.bits, zeros), order=order)


def groups_of(tensors: Tensors, name: str, inputs: int, storage: Storage) -> torch.Tensor | None:
    """Reads each input's group (`g_idx`), if the checkpoint gives it. An index that was never filled in holds -1."""
    if not storage.ordered and name not in tensors:
        return None
    groups = tensors.get(name, (torch.int32, torch.int64), (inputs,))
    return None if (groups == -1).all() else groups


def groups_in(inputs: int, storage: Storage) -> int:
    """Returns how many groups a row has. The last may be short."""
    return -(-inputs // (storage.group or inputs))
