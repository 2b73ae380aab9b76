"""Records each request as a line of JSON and a span. Neither holds a prompt, a reply or an error's message."""

from __future__ import annotations

import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from specfleet_api.generation import InvalidRequest, Origin, Overloaded, Unavailable
from specfleet_api.settings import TRACES_ENV

if TYPE_CHECKING:
    from specfleet_gateway.telemetry.tracing import RequestSpan, Tracer

REQUEST_ID = "x-request-id"
TRACEPARENT = "traceparent"
_SAFE_HEADER = re.compile(r"[!-~]{1,128}")
"""Short, printable ASCII without spaces, which is safe to log and to send back."""


class Spilled(Exception):
    """Ends a request's wait for a replica, since another endpoint has answered it."""


class Rerouted(Exception):
    """Ends a request's wait for a replica, since its deployment has changed. It begins again."""


_OUTCOMES = {
    InvalidRequest: "invalid",
    Overloaded: "overloaded",
    Unavailable: "unavailable",
    Spilled: "spilled",
    Rerouted: "rerouted",
    Exception: "error",
}
"""The outcome of a request that raised is that of the first class that matches."""


def read_origin(headers: Mapping[str, str], fallback_id: str) -> Origin:
    """Reads the request id and the trace context. A value that is not safe counts as absent."""

    def read(name: str) -> str:
        value = headers.get(name, "")
        return value if _SAFE_HEADER.fullmatch(value) else ""

    return Origin(read(REQUEST_ID) or fallback_id, read(TRACEPARENT))


class JsonFormatter(logging.Formatter):
    """Formats log records like the lines of the request log. `withhold_logged_messages` writes their tracebacks."""

    def format(self, record: logging.LogRecord) -> str:
        attributes = {"error": record.exc_text} if record.exc_text else {}
        return _json_line(record.levelname.lower(), record.getMessage(), attributes)


def _json_line(level: str, message: str, attributes: Mapping[str, object]) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "message": message, **attributes})


class RequestRecord:
    """What one process will log and trace about one request."""

    def __init__(self, origin: Origin, span: RequestSpan | None) -> None:
        self._span = span
        self.origin = Origin(origin.request_id, span.traceparent) if span else origin
        """What to send to the next process, so that its span becomes a child of this one."""
        self.outcome = "cancelled"
        self.attributes: dict[str, Any] = {"request_id": origin.request_id}

    def add_phase(self, name: str, began: float, ended: float, **attributes: Any) -> None:
        """Adds a child span, and adds its duration to the attribute `<name>_s`. Times are on the monotonic clock."""
        key = f"{name}_s"
        self.attributes |= attributes
        self.attributes[key] = round(self.attributes.get(key, 0) + ended - began, 6)
        if self._span:
            self._span.add_child(name, began, ended, attributes)


class Telemetry:
    """A process's request log and tracer. Tracing is on only if OpenTelemetry's own variables name a collector."""

    def __init__(self, service: str, log_requests: bool = False) -> None:
        self._log_requests = log_requests
        self._tracer: Tracer | None = None
        if os.environ.get(TRACES_ENV) or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            from specfleet_gateway.telemetry import tracing  # OpenTelemetry is slow to import.

            self._tracer = tracing.Tracer(service)

    @contextmanager
    def record(self, name: str, origin: Origin) -> Iterator[RequestRecord]:
        """Covers one request. On leaving, its span ends and its line is written."""
        span = self._tracer.start(name, origin.traceparent) if self._tracer else None
        record = RequestRecord(origin, span)
        began = time.monotonic()
        try:
            yield record
        except Exception as error:
            record.outcome = next(outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind))
            raise
        finally:
            attributes = record.attributes | {"outcome": record.outcome}
            if span:
                span.end(attributes, failed=record.outcome in ("unavailable", "error"))
                attributes["trace_id"] = span.trace_id
            if self._log_requests:
                attributes["seconds"] = round(time.monotonic() - began, 6)
                sys.stdout.write(_json_line("info", name, attributes) + "\n")
                sys.stdout.flush()

    def close(self) -> None:
        """Sends the spans that are still buffered."""
        if self._tracer:
            self._tracer.close()
