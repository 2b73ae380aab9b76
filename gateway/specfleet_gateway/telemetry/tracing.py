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

_PROPAGATOR = TraceContextTextMapPropagator()


class RequestSpan:
    """The span of one request in this process."""

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span)
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, self._context)
        self.traceparent = headers.get("traceparent", "")
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def add_child(self, name: str, began: float, ended: float, attributes: Mapping[str, Any]) -> None:
        """Records a phase that is already over. The times are on the monotonic clock."""
        wall_offset_s = time.time() - time.monotonic()
        start_ns = int(1e9 * (wall_offset_s + began))
        end_ns = int(1e9 * (wall_offset_s + ended))
        child = self._tracer.start_span(name, self._context, attributes=_namespaced(attributes), start_time=start_ns)
        child.end(end_ns)

    def end(self, attributes: Mapping[str, Any], failed: bool) -> None:
        self._span.set_attributes(_namespaced(attributes))
        if failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracer:
    """Starts request spans, and exports them in batches."""

    def __init__(self, service: str) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or service})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("specfleet")

    def start(self, name: str, traceparent: str) -> RequestSpan:
        parent = _PROPAGATOR.extract({"traceparent": traceparent})
        return RequestSpan(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def close(self) -> None:
        self._provider.shutdown()


def _namespaced(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {f"specfleet.{name}": value for name, value in attributes.items()}
