"""Fetches the drafts that swaps name, from a folder, the hub, a URL or the store of learned drafts."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from specfleet_api.settings import DraftChoice, DraftQuantization, StartupError
from specfleet_api.util.exit_hooks import on_abrupt_exit
from specfleet_engine.loader.source import ModelSource, open_source
from specfleet_engine.models.config import ModelConfig
from specfleet_store.drafts import CARD, DRAFTS, download_learned
from specfleet_store.store import Store, open_store

_REMEMBERED = 2
"""A trial alternates two drafts."""

FileStamps = list[tuple[str, int, int]]
"""The name, size and time of change of each of a model's files."""


class _Opened(NamedTuple):
    source: ModelSource
    stamps: FileStamps


class DraftSources:
    """Opens drafts, and remembers the last two, so that going back to one downloads nothing. Any thread may call it.

    A learned draft is read from a temporary copy, which is removed when nothing refers to its source any more.
    """

    def __init__(
        self,
        check: Callable[[DraftQuantization, ModelConfig], None],
        fit: Callable[[ModelSource, DraftQuantization], None],
    ) -> None:
        """`check` sees a draft's config before its weights are downloaded.

        `fit` checks a draft that has just been opened, and sets how it will be loaded.
        """
        self._check = check
        self._fit = fit
        self._opened: dict[DraftChoice, _Opened] = {}
        """The most recently used comes last."""
        self._opened_lock = threading.Lock()
        self._hub_lock = threading.Lock()
        self._stores: dict[str, Store] = {}

    def open(self, choice: DraftChoice, store_location: str | None) -> ModelSource:
        """Returns the same object as last time if the draft is remembered and unchanged. Raises `StartupError`."""
        source = self.recall(choice)
        if source is None or (choice.learned and self._replaced_in_store(choice, source, store_location)):
            check = partial(self._check, choice.quantization)
            if choice.learned:
                source = self._copy_learned(choice.learned, store_location, check)
            else:
                with self._hub_lock:
                    source = open_source(choice.model, choice.revision, check)
            self._fit(source, choice.quantization)
        self.remember(choice, source)
        return source

    def remember(self, choice: DraftChoice, source: ModelSource) -> None:
        opened = _Opened(source, _file_stamps(source.folder))
        with self._opened_lock:
            others = [(other, entry) for other, entry in self._opened.items() if other != choice]
            self._opened = dict([*others, (choice, opened)][-_REMEMBERED:])

    def forget(self, choice: DraftChoice) -> None:
        with self._opened_lock:
            self._opened.pop(choice, None)

    def forget_learned(self, but: str) -> None:
        """Forgets every learned draft but the one of this name."""
        with self._opened_lock:
            self._opened = {choice: each for choice, each in self._opened.items() if choice.learned in ("", but)}

    def recall(self, choice: DraftChoice) -> ModelSource | None:
        """Returns a remembered draft if its files are unchanged. It asks neither the hub nor the store."""
        opened = self._opened.get(choice)
        return opened.source if opened and opened.stamps == _file_stamps(opened.source.folder) else None

    def _replaced_in_store(self, choice: DraftChoice, copy: ModelSource, store_location: str | None) -> bool:
        """Compares the cards, since a name may be used again once all that was learnt has been discarded."""
        try:
            card = self._store(store_location).read(f"{DRAFTS}/{choice.learned}/{CARD}")
        except OSError as error:
            return isinstance(error, FileNotFoundError)  # While the store is down, the copy serves.
        return card != (copy.folder / CARD).read_bytes()

    def _copy_learned(self, name: str, store_location: str | None, check: Callable[[ModelConfig], None]) -> ModelSource:
        with ExitStack() as cleanup:
            try:
                folder = Path(tempfile.mkdtemp(prefix="specfleet-draft-"))
                remove = partial(shutil.rmtree, folder, ignore_errors=True)
                cleanup.callback(remove)
                cleanup.enter_context(on_abrupt_exit(remove))
                download_learned(self._store(store_location), name, folder)
            except OSError as error:
                raise StartupError(f"cannot copy the learned draft from {store_location}: {error}") from error
            source = open_source(str(folder), None, check)
            weakref.finalize(source, cleanup.pop_all().close)
        return source

    def _store(self, location: str | None) -> Store:
        if location is None:
            raise StartupError("a learned draft needs a store, and this engine has none; start it with --capture")
        if location not in self._stores:
            self._stores[location] = open_store(location)
        return self._stores[location]


def _file_stamps(model: Path) -> FileStamps:
    stamps = []
    for path in [model] if model.is_file() else sorted(model.glob("*")):
        with suppress(OSError):
            stat = path.stat()
            stamps.append((path.name, stat.st_size, stat.st_mtime_ns))
    return stamps
