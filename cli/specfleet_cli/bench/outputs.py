"""Checks and writes the report files of a run."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from specfleet_cli.bench.errors import BenchError


def check_writable(paths: Iterable[Path | None], source: Path | None) -> None:
    """Checks before a long run that each output can be written and is neither `source` nor another output.

    Every file is left as it was.
    """
    taken = []
    created = []
    with suppress(OSError):  # a source that cannot be found is for its reader to report
        taken = [source] if source and source.exists() else []
    try:
        for path in filter(None, paths):
            if not path.exists():
                path.touch()
                created.append(path.resolve())
            elif not path.is_fifo():  # opening a pipe would use up its reader
                path.open("a").close()
            if any(map(path.samefile, taken)):
                raise BenchError(f"{path} is named twice; the input and each output need their own file")
            taken.append(path)
    except OSError as error:
        raise BenchError(f"cannot write {error.filename}: {error.strerror}") from error
    finally:
        for path in created:
            path.unlink()


def write(texts: Mapping[Path, str]) -> None:
    """Writes each text to its path. A file that fails is reported after the others have been written."""
    problems = []
    for path, text in texts.items():
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            problems.append(f"cannot write {path}: {error.strerror}")
    if problems:
        raise BenchError("; ".join(problems))
