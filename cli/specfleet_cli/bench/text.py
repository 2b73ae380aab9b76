"""Reads a text file in the encodings that editors and shells save."""

import io
import json
import re
from pathlib import Path

from specfleet_cli.bench.errors import BenchError

_DOS_END_OF_FILE = "\x1a"
"""The Ctrl-Z that Windows' `copy` puts at the end of a file."""


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every line ending becomes a newline."""
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding)
        raise _refusal(path, before, _not_text(encoding)) from error
    # These decode without an error, but could be measured as text that nobody wrote.
    if encoding.endswith(("-le", "-be")):  # there is no byte-order mark, so the byte order is a guess
        raise _refusal(path, "", _not_text(encoding))
    if "\0" in text:
        raise _refusal(path, text[: text.index("\0")], _not_text(encoding))
    return text.replace("\n\ufeff", "\n").removesuffix(_DOS_END_OF_FILE)  # joined files keep each part's mark


def _not_text(encoding: str) -> str:
    name = encoding.upper() if encoding in ("utf-16", "utf-32") else "UTF-8"
    return f"this is not {name} text; save the file as UTF-8"


def _refusal(path: Path, text_before: str, problem: str) -> BenchError:
    """An error that names the file, and the line on which `text_before` ends."""
    line = 1 + len(re.findall("\r\n?|\n", text_before))
    return BenchError(f"{path}, line {line}: {problem}")
