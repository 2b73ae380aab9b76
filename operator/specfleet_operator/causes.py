"""Why a condition holds, and the error that marks a resource as Stalled."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    """The `reason` and `message` of a condition."""

    reason: str
    message: str


class Stall(Exception):
    """A lasting error: retrying cannot help until someone changes something."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message)
