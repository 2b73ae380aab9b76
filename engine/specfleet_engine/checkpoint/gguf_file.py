"""Reads the GGUF container: its metadata, its table of tensors, and their data.

The gguf library's reader makes several arrays for each token, which takes seconds, and it needs the whole file on disk.
This one reads any stream, so `specfleet plan` needs only the start of a file on the hub.
"""

import io
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from specfleet_api.settings import StartupError
from specfleet_engine.checkpoint.lfs_pointers import check_not_pointer

_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
"""The `struct` code for each of GGUF's numeric value types."""
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_ROWS_AT_ONCE = 4096
"""Tensors are dequantised in chunks of this many rows, which bounds the temporary float32 copy."""


class TensorInfo(NamedTuple):
    """One entry of the file's table of tensors."""

    shape: tuple[int, ...]
    """In torch's order, which is the reverse of the file's."""
    kind: str
    """The GGML type, such as Q4_0."""
    start: int
    size_bytes: int


class GgufFile:
    """A GGUF file whose header has been read. An `opener` gives its bytes if it is not a local file."""

    def __init__(self, name: Path | str, opener: Callable[[], IO[bytes]] | None = None) -> None:
        try:
            import gguf  # Only this format needs the package.
        except ImportError as error:
            raise StartupError(f"{name} needs the gguf package; install specfleet with its engine extra") from error
        self.name = name
        self._library = gguf
        self._opener = opener or (lambda: Path(name).open("rb"))  # noqa: SIM115
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, TensorInfo] = {}
        if not opener:
            check_not_pointer(Path(name))
        with self._opened() as stream:
            self._read_header(_HeaderReader(stream))

    def raw(self, name: str) -> torch.Tensor:
        """Returns a tensor's bytes, as [rows, bytes in a row] of uint8."""
        entry = self.entries[name]
        with self._opened() as stream:
            stream.seek(entry.start)
            data = np.frombuffer(bytearray(stream.read(entry.size_bytes)), np.uint8)
            return torch.from_numpy(data.reshape(math.prod(entry.shape[:-1]), -1))

    def values(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor dequantised to `dtype`."""
        entry = self.entries[name]
        rows = self.raw(name)
        ggml_type = self._library.GGMLQuantizationType[entry.kind]
        result = torch.empty(len(rows), entry.shape[-1], dtype=dtype)
        try:
            for chunk, destination in zip(rows.split(_ROWS_AT_ONCE), result.split(_ROWS_AT_ONCE), strict=True):
                destination.copy_(torch.from_numpy(self._library.dequantize(chunk.numpy(), ggml_type)))
        except NotImplementedError as error:
            raise StartupError(f"{name} in {self.name} is {entry.kind}, which is not supported") from error
        return result.view(entry.shape)

    def _read_header(self, header: "_HeaderReader") -> None:
        if header.take(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        version = header.number("I")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, and only little-endian files of 2 and 3 are supported")
        tensor_count = header.number("Q")
        field_count = header.number("Q")
        self.metadata = {header.text(): header.value(header.number("I")) for _ in range(field_count)}
        entries = {header.text(): self._read_tensor_info(header) for _ in range(tensor_count)}
        parts = self.metadata.get("split.count", 1)
        if parts > 1:
            raise ValueError(f"it is one of {parts} parts; join them with llama-gguf-split --merge")
        # A tensor's start counts from the first aligned byte after the header.
        data_start = header.offset + -header.offset % self.metadata.get("general.alignment", 32)
        self.entries = {name: entry._replace(start=data_start + entry.start) for name, entry in entries.items()}
        end = max((entry.start + entry.size_bytes for entry in self.entries.values()), default=0)
        if end > header.file_bytes:
            raise ValueError(f"it has {header.file_bytes} of {end} bytes, and may be a cut-short download")

    def _read_tensor_info(self, header: "_HeaderReader") -> TensorInfo:
        shape = tuple(reversed(header.numbers("Q", header.number("I"))))
        ggml_type = self._library.GGMLQuantizationType(header.number("I"))
        block_weights, block_bytes = self._library.GGML_QUANT_SIZES[ggml_type]
        if not shape or not all(shape) or shape[-1] % block_weights:
            raise ValueError(f"a tensor of {ggml_type.name} cannot be {list(shape)!s:.80}")
        return TensorInfo(shape, ggml_type.name, header.number("Q"), math.prod(shape) // block_weights * block_bytes)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with self._opener() as stream:
                yield stream
        except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
            raise StartupError(f"cannot read {self.name}: {error}") from error


class _HeaderReader:
    """Reads little-endian values in order. It checks each length first, so a damaged one cannot exhaust memory."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.file_bytes = stream.seek(0, io.SEEK_END)
        self.offset = stream.seek(0)

    def take(self, count: int) -> bytes:
        self.offset += count
        if self.offset > self.file_bytes:
            raise ValueError("it ends inside its header, and may be a cut-short download")
        return self._stream.read(count)

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, value_type: int) -> Any:
        if value_type != _ARRAY_TYPE:
            return self._values(value_type, 1)[0]
        return self._values(value_type=self.number("I"), count=self.number("Q"))

    def _values(self, value_type: int, count: int) -> list[Any]:
        if value_type == _STRING_TYPE:
            return [self.text() for _ in range(count)]
        if value_type not in _STRUCT_CODES:
            raise ValueError(f"its header has a value of the unknown type {value_type}")
        return self.numbers(_STRUCT_CODES[value_type], count)
