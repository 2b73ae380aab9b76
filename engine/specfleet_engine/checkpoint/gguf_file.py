"""The GGUF container.

The gguf library's reader makes several arrays for each token, which takes seconds, and it needs the whole file on disk.
This one reads any stream, so a plan needs only the start of a file on the hub.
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
from specfleet_engine.checkpoint.lfs_pointers import refuse_stand_in

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_ROWS_AT_ONCE = 4096


class Entry(NamedTuple):
    shape: tuple[int, ...]
    """As torch orders it."""
    kind: str
    """Such as Q4_0."""
    start: int
    size_bytes: int


class GgufFile:
    def __init__(self, name: Path | str, opener: Callable[[], IO[bytes]] | None = None) -> None:
        try:
            import gguf  # only this format needs it
        except ImportError as error:
            raise StartupError(f"{name} needs the gguf package; install specfleet with its engine extra") from error
        self.name, self._library, self._opener = name, gguf, opener or (lambda: Path(name).open("rb"))  # noqa: SIM115
        if not opener:
            refuse_stand_in(Path(name))
        with self._opened() as stream:
            header = _Header(stream)
            if header.take(4) != b"GGUF":
                raise ValueError("it is not a GGUF file")
            if (version := header.number("I")) not in (2, 3):
                raise ValueError(f"its version is {version}, and only little-endian files of 2 and 3 are supported")
            tensors, fields = header.number("Q"), header.number("Q")
            self.metadata: dict[str, Any] = {header.text(): header.value(header.number("I")) for _ in range(fields)}
            entries = {header.text(): self._entry(header) for _ in range(tensors)}
            if (parts := self.metadata.get("split.count", 1)) > 1:
                raise ValueError(f"it is one of {parts} parts; join them with llama-gguf-split --merge")
            first = header.place + -header.place % self.metadata.get("general.alignment", 32)
            self.entries = {key: entry._replace(start=first + entry.start) for key, entry in entries.items()}
            if (end := max((e.start + e.size_bytes for e in self.entries.values()), default=0)) > header.size:
                raise ValueError(f"it has {header.size} of {end} bytes, and may be a cut-short download")

    def raw(self, name: str) -> torch.Tensor:
        """[rows, bytes in a row] of uint8."""
        entry = self.entries[name]
        with self._opened() as stream:
            stream.seek(entry.start)
            data = np.frombuffer(bytearray(stream.read(entry.size_bytes)), np.uint8)
            return torch.from_numpy(data.reshape(math.prod(entry.shape[:-1]), -1))

    def values(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        entry, rows = self.entries[name], self.raw(name)
        kind, result = (
            self._library.GGMLQuantizationType[entry.kind],
            torch.empty(len(rows), entry.shape[-1], dtype=dtype),
        )
        try:
            for part, into in zip(rows.split(_ROWS_AT_ONCE), result.split(_ROWS_AT_ONCE), strict=True):
                into.copy_(torch.from_numpy(self._library.dequantize(part.numpy(), kind)))
        except NotImplementedError as error:
            raise StartupError(f"{name} in {self.name} is {entry.kind}, which is not supported") from error
        return result.view(entry.shape)

    def _entry(self, header: "_Header") -> Entry:
        shape = tuple(reversed(header.numbers("Q", header.number("I"))))
        kind = self._library.GGMLQuantizationType(header.number("I"))
        weights, size_bytes = self._library.GGML_QUANT_SIZES[kind]
        if not shape or not all(shape) or shape[-1] % weights:
            raise ValueError(f"a tensor of {kind.name} cannot be {list(shape)!s:.80}")
        return Entry(shape, kind.name, header.number("Q"), math.prod(shape) // weights * size_bytes)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with self._opener() as stream:
                yield stream
        except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
            raise StartupError(f"cannot read {self.name}: {error}") from error


class _Header:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.size, self.place = stream, stream.seek(0, io.SEEK_END), stream.seek(0)

    def take(self, count: int) -> bytes:
        self.place += count
        if self.place > self.size:
            raise ValueError("it ends inside its header, and may be a cut-short download")
        return self._stream.read(count)

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(code))
        return list(struct.unpack(f"<{count}{code}", data))

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self.number("I"), self.number("Q"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        return self.numbers(_NUMBERS[kind], count)
