"""Shows in a resource's status that its passes fail."""

import logging
import time
from http import HTTPStatus
from typing import Any

from specfleet_api.kube.credentials import CredentialsError
from specfleet_api.status import BaseStatus
from specfleet_operator.causes import Cause, Setback, Stall
from specfleet_operator.kube.client import ApiError
from specfleet_operator.kube.resource_cache import Resource
from specfleet_operator.status.conditions import failed_status
from specfleet_operator.status.write import ConditionWriter

log = logging.getLogger(__name__)

_TOLERATED = 2
"""Failed passes in a row that are only tried again. A conflict or a timeout is routine."""
_MESSAGE_LIMIT = 1000


class FailureReporter:
    """Counts one resource's failed passes, and reports their cause once they go on."""

    def __init__(self, writer: ConditionWriter[Any]) -> None:
        self.status: BaseStatus | None = None
        """What it has reported while passes fail. The metrics read it here, since it may not have been stored."""
        self._writer = writer
        self._failures = 0

    def passed(self) -> None:
        self._failures = 0
        self.status = None

    async def failed(self, resource: Resource | None, error: Exception) -> None:
        """Never raises. `resource` is the last copy that could be read."""
        self._failures += 1
        if resource is None or (self._failures <= _TOLERATED and not isinstance(error, Stall)):
            return
        metadata = resource.metadata
        try:
            conditions = (self.status or resource.status).conditions
            previous = resource.status.model_copy(update={"conditions": conditions})
            self.status = failed_status(metadata, previous, _cause(error), now=time.time())
            try:
                await self._writer.write(resource, self.status)
            except ApiError:
                await self._writer.warn(metadata, self.status)
                raise
        except Exception as second:
            if not (isinstance(second, ApiError) and second.status == HTTPStatus.NOT_FOUND):
                log.warning("%s/%s: cannot report the failure: %s", metadata.namespace, metadata.name, second)


def _cause(error: Exception) -> Cause:
    text = str(error)[:_MESSAGE_LIMIT]
    if isinstance(error, Stall):
        return error.cause
    if isinstance(error, ApiError) and error.lasting:
        return Cause("ApiRefused", text)
    if isinstance(error, ApiError | CredentialsError):
        return Setback("ApiUnavailable", text)
    return Cause("InternalError", f"each pass raises {type(error).__name__}: {text}; see the operator's log")
