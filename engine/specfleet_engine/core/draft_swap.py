"""Replaces the draft model while the engine serves."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from specfleet_api.settings import DraftChoice, StartupError

if TYPE_CHECKING:  # these import torch, and a server opens its ports first
    from specfleet_engine.core.engine import Engine
    from specfleet_engine.loader.source import ModelSource
    from specfleet_engine.speculation.draft_loader import DraftLoader

log = logging.getLogger(__name__)

_RETRY_S = 300
"""A failure is forgotten after this long, so that the operator asks again. A download may have been at fault."""
_PAGE_WAIT_S = 0.05
"""Timing the new model needs a free KV page, and this is the pause between tries."""
_MAX_ERROR_CHARS = 500

BetweenSteps = Callable[[Callable[["Engine"], Any]], Future[Any]]
"""Runs a function on the step thread, between two steps."""


class SwapAttempt(NamedTuple):
    """A draft that is being loaded or, with an `error`, has failed to load."""

    choice: DraftChoice
    error: str = ""
    failed_at: float = 0


class DraftSwap:
    """Loads a requested draft on a thread of its own, and switches to it between two steps.

    Only the latest request counts. If the new draft fails to load, the old one stays or is loaded again.
    """

    def __init__(
        self,
        loader: DraftLoader,
        current: DraftChoice | None,
        between_steps: BetweenSteps,
        clock: Callable[[], float] = time.monotonic,
        *,
        store_location: str | None = None,
    ) -> None:
        self.current = current
        self._loader = loader
        self._between_steps = between_steps
        self._clock = clock
        self._store_location = store_location
        self._threads: list[threading.Thread] = []
        self._attempt: SwapAttempt | None = None
        self._attempt_lock = threading.Lock()
        self._loading_lock = threading.Lock()

    @property
    def loading(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    @property
    def attempt(self) -> SwapAttempt | None:
        """The swap that is under way, or the last one if it failed lately."""
        attempt = self._attempt
        if attempt and attempt.error and self._clock() - attempt.failed_at > _RETRY_S:
            return None
        return attempt

    def request(self, choice: DraftChoice) -> None:
        """Starts a swap, unless one to the same draft is under way. It does not wait."""
        attempt = SwapAttempt(choice)
        with self._attempt_lock:
            if self._attempt != attempt:
                self._attempt = attempt
                thread = threading.Thread(target=self._run, args=(attempt,), name="swap", daemon=True)
                thread.start()
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _run(self, attempt: SwapAttempt) -> None:
        failure = None
        try:
            # The download holds no lock, so a store that hangs does not hold up a later request.
            source = None if self._is_settled_on(attempt.choice) else self._open(attempt.choice)
            with self._loading_lock:
                if self._attempt is attempt and attempt.choice != self.current:
                    self._swap(attempt.choice, source or self._open(attempt.choice))
        except Exception as error:
            message = str(error) if isinstance(error, StartupError) else repr(error)
            cause = " ".join(message.split())
            log.warning("Cannot change the draft to %s: %s", attempt.choice, cause)
            failure = SwapAttempt(attempt.choice, cause[:_MAX_ERROR_CHARS], self._clock())
        with self._attempt_lock:
            if self._attempt is attempt:
                self._attempt = failure

    def _is_settled_on(self, choice: DraftChoice) -> bool:
        """Waits for a load that is under way, and returns whether this draft serves after it."""
        with self._loading_lock:
            return choice == self.current

    def _open(self, choice: DraftChoice) -> ModelSource:
        return self._loader.open(choice, self._store_location)

    def _swap(self, choice: DraftChoice, source: ModelSource) -> None:
        previous = self.current
        if previous is None or self._loader.fits_beside(source):
            self._install(choice, source)
            return
        log.info("Both drafts do not fit, so the engine decodes without one while %s loads.", choice)
        self._between_steps(lambda engine: engine.set_draft(None)).result()
        self._loader.held_bytes = 0
        try:
            self._install(choice, source)
        except Exception as error:
            failure = StartupError(str(error))  # without the traceback, which holds the weights read so far
        else:
            return
        self.current = None
        self._install(previous, self._open(previous))
        raise failure

    def _install(self, choice: DraftChoice, source: ModelSource) -> None:
        make_proposer = self._loader.read(source)

        def switch(engine: Engine) -> bool:
            proposer = make_proposer()
            if proposer:
                engine.set_draft(proposer)
            return proposer is not None

        while not self._between_steps(switch).result():
            time.sleep(_PAGE_WAIT_S)
        self.current = choice
        log.info("The draft is now %s.", choice)
