"""Explains the hub client's errors, and tries again after those that may pass."""

import errno
import logging
import os
import random
import ssl
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import errors

from specfleet_api.settings import StartupError, TransientStartupError
from specfleet_engine.checkpoint.hub_cache import cache_folder
from specfleet_store.outages import causes_of, is_broken_hub_transfer, is_outage

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_RETRY_DELAYS_S = (1, 3, 9)
"""The longest wait before each further try. After these the process exits, and Kubernetes backs off in its place."""
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


def with_retries(
    call: Callable[[], Result], model: str, revision: str | None, sleep: Callable[[float], None] = time.sleep
) -> Result:
    """Returns the result of a `call` to the hub. Its error becomes a `StartupError` that names the remedy."""
    delays_s = list(_RETRY_DELAYS_S)
    while True:
        try:
            return call()
        except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
            if isinstance(error, StartupError) and not _may_pass(error):
                raise
            explained = _explain(error, model, revision)
            if not delays_s or not isinstance(explained, TransientStartupError):
                raise explained from error
            log.warning("Trying again: %s", explained)
        sleep(delays_s.pop(0) * random.uniform(0.5, 1))  # Replicas that failed together do not return together.


def is_unwritable(error: BaseException) -> bool:
    """Returns whether the error says that the cache may not be written."""
    return isinstance(error, OSError) and error.errno in _UNWRITABLE


def _explain(error: Exception, model: str, revision: str | None) -> StartupError:
    if isinstance(error, errors.GatedRepoError):
        return StartupError(f"model {model!r} is gated; accept its terms on the hub and give a token in HF_TOKEN")
    if isinstance(error, errors.RevisionNotFoundError):
        return StartupError(f"model {model!r} has no revision {revision!r}")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return StartupError(f"the hub has no file {model!r}; check its name, and the letter case")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return StartupError(
            f"model {model!r} is neither a folder nor on the hub; check the name, or set HF_TOKEN if it is private"
        )
    failure = f"cannot download model {model!r}"
    if is_unwritable(error):
        return StartupError(
            f"{failure}: user {os.getuid()} may not write to the cache {cache_folder()} ({_one_line(error)})."
            " Many ReadWriteMany volumes ignore fsGroup, so make the volume writable for that user or one of its groups"
            f" ({', '.join(map(str, sorted({os.getgid(), *os.getgroups()})))}) with chown, chmod or the storage"
            " class's uid and gid options, or download the model into it beforehand"
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StartupError(f"{failure}: the cache {cache_folder()} is full; give it a larger volume")
    passing = _may_pass(error)
    if passing:
        return TransientStartupError(f"{failure} for now: {_one_line(passing)}")
    return StartupError(f"{failure}: {_one_line(error)}")


def _may_pass(error: BaseException) -> BaseException | None:
    """Returns the error, or the cause of it, that shows an outage of the hub or the network. None if there is none."""
    causes = list(causes_of(error))
    if any(isinstance(cause, errors.OfflineModeIsEnabled | ssl.SSLCertVerificationError) for cause in causes):
        return None
    for cause in causes:
        if isinstance(cause, errors.HfHubHTTPError):
            return cause if is_outage(cause.response.status_code) else None
        if isinstance(cause, ConnectionError | TimeoutError) or is_broken_hub_transfer(cause):
            return cause
        if isinstance(cause, FileNotFoundError) and str(cause.filename).endswith(".incomplete"):
            return cause  # Something removed the part file during the download.
    return None


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
