"""Changes the draft model on a thread of its own, while the engine serves."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from specfleet_api.settings import DraftChoice, StartupError

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine
    from specfleet_engine.loader.source import Source
    from specfleet_engine.speculation.draft_loader import DraftLoader

log = logging.getLogger(__name__)

RETRY_S = 300
"""A failure is forgotten after this, so that whoever asked can ask again. A download may have been at fault."""
_PAGE_WAIT_S = 0.05

BetweenSteps = Callable[[Callable[["Engine"], Any]], Future[Any]]


class Attempt(NamedTuple):
    choice: DraftChoice
    error: str = ""
    failed_at: float = 0


class DraftSwap:
    """Only the latest wish counts."""

    def __init__(self, loader: DraftLoader, in_force: DraftChoice | None, between_steps: BetweenSteps) -> None:
        self.in_force = in_force
        self._loader, self._between_steps = loader, between_steps
        self._attempt: Attempt | None = None
        self._lock, self.turn = threading.Lock(), threading.Lock()

    @property
    def attempt(self) -> Attempt | None:
        attempt = self._attempt
        return None if attempt and attempt.error and time.monotonic() - attempt.failed_at > RETRY_S else attempt

    def request(self, choice: DraftChoice) -> None:
        with self._lock:
            if self._attempt != Attempt(choice):
                self._attempt = attempt = Attempt(choice)
                threading.Thread(target=self._run, args=(attempt,), name="swap", daemon=True).start()

    def _run(self, attempt: Attempt) -> None:
        with self.turn:
            outcome = None
            try:
                if self._attempt is attempt and attempt.choice != self.in_force:
                    self._swap(attempt)
            except Exception as error:
                cause = " ".join((str(error) if isinstance(error, StartupError) else repr(error)).split())
                log.warning("Cannot change the draft to %s: %s", attempt.choice, cause)
                outcome = Attempt(attempt.choice, cause[:500], time.monotonic())
            with self._lock:
                self._attempt = outcome if self._attempt is attempt else self._attempt

    def _swap(self, attempt: Attempt) -> None:
        source, old = self._loader.open(attempt.choice), self.in_force
        if self._attempt is not attempt:
            return
        if old is None or self._loader.fits_beside(source):
            self._install(attempt.choice, source)
            return
        log.info("Both drafts do not fit, so the engine decodes without one while %s loads.", attempt.choice)
        self._between_steps(lambda engine: engine.set_draft(None)).result()
        self._loader.held_bytes = 0
        try:
            self._install(attempt.choice, source)
        except Exception as error:
            failure = StartupError(str(error))  # without the traceback, which holds the weights read so far
        else:
            return
        self.in_force = None
        self._install(old, self._loader.open(old))
        raise failure

    def _install(self, choice: DraftChoice, source: Source) -> None:
        start = self._loader.read(source)

        def switch(engine: Engine) -> bool:
            if draft := start():
                engine.set_draft(draft)
            return draft is not None

        while not self._between_steps(switch).result():
            time.sleep(_PAGE_WAIT_S)
        self.in_force = choice
        log.info("The draft is now %s.", choice)
