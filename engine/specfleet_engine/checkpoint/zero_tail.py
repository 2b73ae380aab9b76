"""Recognises a file of weights that has its full size but ends in zeros, as a download that was cut off can leave it.

Zeros are sound in a bias, in the rows or columns that pad a matrix, and in the output matrices of a layer that was
added to a trained model. Only the zeros and one more row are read.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

from specfleet_api.settings import StartupError

_WEIGHTS = re.compile(
    r"\.(q?weight|weight_packed|weight_scale(_inv)?|scales|absmax|(nested_)?quant_map|nested_absmax"
    r"|(gate_up|down)_proj(_blocks|_scales)?)$"
)
"""The tensors that training or quantising fills. Others, such as biases and zero points, may hold any zeros."""
_LAYER_OUTPUTS = re.compile(r"\.(o_proj|down_proj|attn_output|ffn_down)([._]|$)")
_CHANCE_BYTES = 16
"""Fewer zeros than this may end any tensor."""
_CHANCE_SHARE = 1 / 16
"""A row of a pruned matrix may end in this share of zeros."""
_PRUNED_BYTES = 4
"""A row that has a run of so many zeros counts as pruned."""
_MAX_PADDING_ROWS = 4096
"""A vocabulary is rounded up by fewer rows than this."""
_CHUNK_BYTES = 1 << 20


class Extent(NamedTuple):
    """Where a tensor lies in its file."""

    name: str
    shape: tuple[int, ...]
    start: int
    size_bytes: int
    may_be_zero: bool = False
    """Whether it is sound whatever zeros it holds."""


def check_tail(path: Path, extents: Iterable[Extent]) -> None:
    """Refuses the file if zeros that no sound model has run to its end."""
    with path.open("rb") as file:
        for extent in sorted(extents, key=lambda extent: extent.start, reverse=True):
            zero_bytes = _trailing_zeros(file, extent.start, extent.size_bytes)
            if zero_bytes and _is_damage(file, extent, zero_bytes):
                raise StartupError(
                    f"{path} ends in zeros where {extent.name} should be, as a download or a copy that was cut off"
                    " does; delete the file and fetch it again"
                )
            if zero_bytes < extent.size_bytes:
                return


def _is_damage(file: IO[bytes], extent: Extent, zero_bytes: int) -> bool:
    if extent.may_be_zero or not _WEIGHTS.search(extent.name):
        return False
    if zero_bytes == extent.size_bytes:
        return not _LAYER_OUTPUTS.search(extent.name)
    sides = [side for side in extent.shape if side > 1]
    if len(sides) < 2:
        return zero_bytes >= _CHANCE_BYTES
    if 2 * zero_bytes >= extent.size_bytes:
        return True
    # Padding takes whole rows, or the same columns of every row. A cut falls anywhere.
    row_bytes = extent.size_bytes // math.prod(sides[:-1])
    zero_rows, zeros_in_row = divmod(zero_bytes, row_bytes)
    if zero_rows >= _MAX_PADDING_ROWS:
        return True
    file.seek(max(extent.start, extent.start + extent.size_bytes - (zero_rows + 2) * row_bytes))
    row_before = file.read(row_bytes).rstrip(b"\0")
    padding_bytes = row_bytes - len(row_before)
    is_pruned = bytes(_PRUNED_BYTES) in row_before
    chance_bytes = _CHANCE_SHARE * row_bytes if is_pruned else 0
    return zeros_in_row - padding_bytes >= max(_CHANCE_BYTES, chance_bytes)


def _trailing_zeros(file: IO[bytes], start: int, size_bytes: int) -> int:
    """Returns how many zero bytes end a range of the file."""
    end = start + size_bytes
    while end > start:
        chunk_start = file.seek(max(start, end - _CHUNK_BYTES))
        kept_bytes = len(file.read(end - chunk_start).rstrip(b"\0"))
        end = chunk_start + kept_bytes
        if kept_bytes:
            break
    return start + size_bytes - end
