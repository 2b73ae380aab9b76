"""The counters and histograms of the operator's own work. `controller/collector.py` exports them with its gauges."""

from prometheus_client import Counter, Histogram

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

PASSES = Counter("specfleet_operator_passes", "Passes over a resource.", ["result"], registry=None)
PASS_SECONDS = Histogram("specfleet_operator_pass_seconds", "How long a pass took.", buckets=_BUCKETS_S, registry=None)
LATENESS = Histogram(
    "specfleet_operator_pass_lateness_seconds",
    "How long after it was due a pass began.",
    buckets=_BUCKETS_S,
    registry=None,
)
WRITES = Counter("specfleet_operator_writes", "Write requests to the API server.", ["kind"], registry=None)
ALERT_REQUESTS = Counter("specfleet_operator_alert_requests", "Requests to /alerts.", ["code"], registry=None)
