"""A span and a line of JSON for each request. Neither holds any text of a prompt or a reply, nor an error's message."""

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
    from specfleet_gateway.telemetry.tracing import Span

REQUEST_ID, TRACEPARENT = "x-request-id", "traceparent"
_PLAIN = re.compile(r"[!-~]{1,128}")
_OUTCOMES = {InvalidRequest: "invalid", Overloaded: "overloaded", Unavailable: "unavailable", Exception: "error"}


def read_origin(headers: Mapping[str, str], fallback_id: str) -> Origin:
    given = [value if _PLAIN.fullmatch(value := headers.get(name, "")) else "" for name in (REQUEST_ID, TRACEPARENT)]
    return Origin(given[0] or fallback_id, given[1])


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        facts = {"error": self.formatException(record.exc_info)} if record.exc_info else {}
        return _line(record.levelname.lower(), record.getMessage(), facts)


def _line(level: str, message: str, facts: Mapping[str, object]) -> str:
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    return json.dumps({"time": now, "level": level, "message": message, **facts})


class RequestRecord:
    """One request in one process."""

    def __init__(self, origin: Origin, span: Span | None) -> None:
        self._span = span
        self.origin = Origin(origin.request_id, span.traceparent) if span else origin
        """For the next process."""
        self.outcome = "cancelled"
        self.facts: dict[str, Any] = {"request_id": origin.request_id}

    def phase(self, name: str, began: float, ended: float, **facts: Any) -> None:
        """The times are on the monotonic clock."""
        key = f"{name}_s"
        self.facts |= facts | {key: round(self.facts.get(key, 0) + ended - began, 6)}
        if self._span:
            self._span.child(name, began, ended, facts)


class Telemetry:
    """Traces go to the collector that OpenTelemetry's own variables name, and nowhere without them."""

    def __init__(self, service: str, log_requests: bool = False) -> None:
        self._log_requests, self._tracer = log_requests, None
        if os.environ.get(TRACES_ENV) or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
            from specfleet_gateway.telemetry.tracing import Tracer  # slow to import

            self._tracer = Tracer(service)

    @contextmanager
    def record(self, name: str, origin: Origin) -> Iterator[RequestRecord]:
        span = self._tracer.start(name, origin.traceparent) if self._tracer else None
        record, began = RequestRecord(origin, span), time.monotonic()
        try:
            yield record
        except Exception as error:
            record.outcome = next(word for kind, word in _OUTCOMES.items() if isinstance(error, kind))
            raise
        finally:
            facts = record.facts | {"outcome": record.outcome}
            if span:
                span.end(facts, failed=record.outcome in ("unavailable", "error"))
                facts["trace_id"] = span.trace_id
            if self._log_requests:
                sys.stdout.write(_line("info", name, facts | {"seconds": round(time.monotonic() - began, 6)}) + "\n")
                sys.stdout.flush()

    def close(self) -> None:
        if self._tracer:
            self._tracer.close()
