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
    from specfleet_engine.executor.draft_ranks import OpenedDraft
    from specfleet_engine.speculation.draft_loader import DraftLoader

log = logging.getLogger(__name__)

_RETRY_S = 300
"""A failure is forgotten after this long, so that the operator asks again. A download may have been at fault."""
_STANDBY_S = 600
"""The draft that was replaced stays in memory for this long, since a trial or a revert comes back to it."""
_PAUSE_S = 0.025
"""Steps wait for about this long at a time while the new model's graphs are captured."""
_RESUME_S = 0.05
"""Steps then run for this long, as they do between tries to get the free KV page that its warm-up needs."""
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
        standby_s: float = _STANDBY_S,
    ) -> None:
        self.current = current
        self._loader = loader
        self._between_steps = between_steps
        self._clock = clock
        self._store_location = store_location
        self._standby_s = standby_s
        self._standby_timer: threading.Timer | None = None
        self._displaced: DraftChoice | None = None
        """The draft that has been freed to make room, for as long as no other serves."""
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

    def close(self) -> None:
        if self._standby_timer:
            self._standby_timer.cancel()

    def _run(self, attempt: SwapAttempt) -> None:
        cause = self._try(attempt.choice, wanted=lambda: self._attempt is attempt and attempt.choice != self.current)
        displaced = self._displaced
        if cause and displaced:
            self._try(displaced, wanted=lambda: self.current is None)
        with self._attempt_lock:
            if self._attempt is attempt:
                self._attempt = SwapAttempt(attempt.choice, cause, self._clock()) if cause else None

    def _try(self, choice: DraftChoice, wanted: Callable[[], bool]) -> str:
        """Swaps to a draft, unless it is no longer `wanted`. Returns the cause of a failure, or an empty string."""
        with self._loading_lock:
            if not wanted():
                return ""
        try:
            # The download holds no lock, so a store that hangs does not hold up a later request.
            draft = self._loader.open(choice, self._store_location)
            with self._loading_lock:
                if wanted():
                    self._swap(draft)
                else:
                    self._restart_standby_timer()  # which will remove the copy
        except Exception as error:
            cause = " ".join(_describe(error).split())
            log.warning("Cannot change the draft to %s: %s", choice, cause)
            return cause[:_MAX_ERROR_CHARS]
        return ""

    def _swap(self, draft: OpenedDraft) -> None:
        if not self._loader.make_room(draft) and self.current:
            log.info("Both drafts do not fit, so the engine decodes without one while %s loads.", draft.choice)
            self._between_steps(lambda engine: engine.set_draft(None)).result()
            self._loader.release_serving()
            self._displaced = self.current
        try:
            self._install(draft)
        except Exception as error:
            failure = StartupError(_describe(error))  # without the traceback, which holds the weights read so far
        else:
            return
        if self._displaced:
            self.current = None
        self._loader.release_unused()
        if not (self._standby_timer and self._standby_timer.is_alive()):
            self._restart_standby_timer()  # which will remove the copy
        raise failure

    def _install(self, draft: OpenedDraft) -> None:
        make_proposer = self._loader.read(draft, _PAUSE_S)

        def switch(engine: Engine) -> bool:
            proposer = make_proposer()
            if proposer:
                engine.set_draft(proposer)
            return proposer is not None

        while not self._between_steps(switch).result():
            time.sleep(_RESUME_S)
        self.current = draft.choice
        self._displaced = None
        log.info("The draft is now %s.", draft.choice)
        self._restart_standby_timer()

    def _restart_standby_timer(self) -> None:
        def release() -> None:
            with self._loading_lock:
                if self._standby_timer is not threading.current_thread():
                    return
                attempt = self._attempt
                if attempt and not attempt.error and attempt.choice != self.current:  # another is being opened
                    self._restart_standby_timer()
                else:
                    self._loader.forget_learned(but=self.current.learned if self.current else "")
                    self._loader.release_standby()

        self.close()
        self._standby_timer = threading.Timer(self._standby_s, release)
        self._standby_timer.daemon = True
        self._standby_timer.start()


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, StartupError) else repr(error)
