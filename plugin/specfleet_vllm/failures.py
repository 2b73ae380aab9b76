"""Turns a failed start into one last line, `error: CAUSE`, and an exit status that says whether it may pass.

The cause often lies in one of vLLM's child processes, while the parent raises only "see root cause above". So every
process notes the exceptions that it logs in one file, and the parent looks there.
"""

import contextlib
import errno
import json
import logging
import re
import ssl
from pathlib import Path
from typing import Any, NamedTuple

from specfleet_store.outages import causes_of, is_broken_hub_transfer, is_outage

EXIT_CRASH = 1
"""The cause may lie outside the pod. The operator waits for a few restarts before it calls that lasting."""
EXIT_TRY_AGAIN = 75
"""The hub or the network is down."""
EXIT_CANNOT_START = 78
"""Starting again will not help."""

NOTES_ENV = "SPECFLEET_ERROR_NOTES"
"""The launcher tells its child processes here which file to note their errors in."""
DIED_SILENTLY = "a process of vLLM's died without an error, as when it is killed for lack of memory"

_CAUSE_LIMIT = 900
"""The most characters of a cause. A pod's status keeps only the end of its log, and that must hold the whole line."""
_POINTS_ELSEWHERE = re.compile(r"root cause|check the logs|EngineCore encountered an issue", re.IGNORECASE)
_QUOTES_A_WORKER = "Worker failed with error"
"""Such an error points elsewhere too, but the worker may be on another node, whose notes are out of reach."""
_FATAL_LOG = re.compile(
    r"failed to start|WorkerProc hit an exception|fatal error|output_handler failed|Error in inspecting"
)
"""How vLLM introduces an exception that it does not recover from."""
_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|unable to|failed to) allocate memory|bad_alloc|not enough (gpu )?memory"
    r"|no available memory|free memory on device|available (kv cache )?memory|insufficient memory",
    re.IGNORECASE,
)
_PEER_ERRORS = {"DistNetworkError", "DistStoreError"}
_PEER_LOST = re.compile(r"Connection (closed|reset) by peer|remote process exited", re.IGNORECASE)


class StartupError(Exception):
    """The launcher's own refusal to start. Its message names the cause and the remedy."""


class TryAgain(StartupError):
    """A refusal to start whose cause may pass."""


class Failure(NamedTuple):
    exit_status: int
    cause: str

    def line(self) -> str:
        return f"error: {self.cause[:_CAUSE_LIMIT]}"


def diagnose(error: BaseException, notes: Path) -> Failure:
    """Explains the error that ended the launcher, with the help of those that were noted on the way."""
    if not _POINTS_ELSEWHERE.search(str(error)):
        return explain(error)
    return noted_failure(notes) or Failure(EXIT_CRASH, f"{DIED_SILENTLY}: {_one_line(error)}")


def explain(error: BaseException) -> Failure:
    """Explains one exception."""
    causes = list(causes_of(error))
    text = _one_line(error)
    if isinstance(error, StartupError):
        return Failure(EXIT_TRY_AGAIN if isinstance(error, TryAgain) else EXIT_CANNOT_START, text)
    outage = _outage(causes)
    if outage:
        return Failure(EXIT_TRY_AGAIN, f"cannot download model for now: {_one_line(outage)}")
    if _class_names(error) & _PEER_ERRORS or _PEER_LOST.search(text):
        return Failure(EXIT_CRASH, f"vLLM lost touch with another of its ranks: {text}")
    for cause in causes:
        if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
            return Failure(EXIT_CANNOT_START, f"too little memory: {_one_line(cause)}")
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return Failure(EXIT_CANNOT_START, f"a volume is full, most likely the model cache: {_one_line(cause)}")
    return Failure(EXIT_CANNOT_START, f"vLLM failed: {text}")


def note_logged_errors(notes: Path) -> None:
    """From now on, appends to `notes` each exception that this process logs as an error.

    It hooks the making of log records, since vLLM replaces all handlers whenever it configures logging.
    """
    make_record = logging.getLogRecordFactory()

    def make_and_note(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
        if error and record.levelno >= logging.ERROR and _FATAL_LOG.search(str(record.msg)):
            note(error, notes)
        return record

    logging.setLogRecordFactory(make_and_note)


def note(error: BaseException, notes: Path) -> None:
    """Appends the error to `notes`, unless it only points to another one."""
    if _POINTS_ELSEWHERE.search(str(error)) and _QUOTES_A_WORKER not in str(error):
        return
    with contextlib.suppress(OSError), notes.open("a") as file:
        file.write(json.dumps(explain(error)) + "\n")


def noted_failure(notes: Path) -> Failure | None:
    """Returns the first failure that was noted, passing over ranks that only saw another one die."""
    failures = []
    for line in notes.read_text().splitlines():
        with contextlib.suppress(ValueError):  # A process may be killed in mid-line.
            failures.append(Failure(*json.loads(line)))
    return min(failures, key=lambda failure: failure.exit_status == EXIT_CRASH, default=None)


def _outage(causes: list[BaseException]) -> BaseException | None:
    """Returns the cause that shows an outage of the hub or the network, if there is one."""
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError) or "OfflineModeIsEnabled" in _class_names(cause):
            return None
    for cause in causes:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(status, int):
            return cause if is_outage(status) else None
        if is_broken_hub_transfer(cause):
            return cause
    return None


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _one_line(error: BaseException) -> str:
    text = str(error)
    list_errors = getattr(error, "errors", None)
    if "ValidationError" in _class_names(error) and callable(list_errors):
        # pydantic's own text buries the message under the whole input.
        text = "; ".join(map(_field_error, list_errors()))
    elif isinstance(error, AssertionError | LookupError | AttributeError):
        text = f"{type(error).__name__} {text}"
    return " ".join(text.split()) or type(error).__name__


def _field_error(error: dict[str, Any]) -> str:
    message = str(error["msg"]).removeprefix("Value error, ")
    field = ".".join(map(str, error["loc"]))
    return f"{field}: {message}" if field else message
