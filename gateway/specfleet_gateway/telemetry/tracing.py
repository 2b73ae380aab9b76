"""OpenTelemetry spans, sent by OTLP over gRPC."""

import os
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_HEADERS = TraceContextTextMapPropagator()


class Span:
    def __init__(self, tracer: trace.Tracer, own: trace.Span) -> None:
        self._tracer, self._own, self._context = tracer, own, trace.set_span_in_context(own)
        headers: dict[str, str] = {}
        _HEADERS.inject(headers, self._context)
        self.traceparent = headers.get("traceparent", "")
        self.trace_id = trace.format_trace_id(own.get_span_context().trace_id)

    def child(self, name: str, began: float, ended: float, facts: Mapping[str, Any]) -> None:
        offset = time.time() - time.monotonic()
        start, end = (int(1e9 * (offset + moment)) for moment in (began, ended))
        self._tracer.start_span(name, self._context, attributes=_named(facts), start_time=start).end(end)

    def end(self, facts: Mapping[str, Any], failed: bool) -> None:
        self._own.set_attributes(_named(facts))
        if failed:
            self._own.set_status(trace.StatusCode.ERROR)
        self._own.end()


class Tracer:
    def __init__(self, service: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or service})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("specfleet")

    def start(self, name: str, traceparent: str) -> Span:
        parent = _HEADERS.extract({"traceparent": traceparent})
        return Span(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def close(self) -> None:
        self._provider.shutdown()


def _named(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {f"specfleet.{name}": value for name, value in facts.items()}
