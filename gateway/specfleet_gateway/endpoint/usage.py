"""What each request uses, and the metrics that add it up by tenant and model."""

import time
from collections.abc import Container
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram

from specfleet_api import metrics
from specfleet_gateway.endpoint.quota import Reservation

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 300)
"""Fewer than an engine's, since there is a histogram for each tenant and model."""


class Labels(NamedTuple):
    """All come from the config or from the engines, so that no client can add a series."""

    tenant: str
    deployment: str = ""
    model: str = ""


class Usage:
    """The tokens of one request so far."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.first_token_s: float | None = None
        self.prompt_tokens = 0
        self.reply_tokens = 0
        self.is_exact = True
        self.broke_off = False
        """Whether a reply that began with the status 200 has ended in an error."""
        self.is_complete = False
        """Whether a stream has told its totals. Some clients then leave before its last bytes."""
        self.reservation: Reservation | None = None

    def update(self, prompt_tokens: int, reply_tokens: int, *, is_exact: bool = True) -> None:
        self.prompt_tokens = prompt_tokens
        self.reply_tokens = reply_tokens
        self.is_exact = is_exact
        if self.reservation:
            self.reservation.used(prompt_tokens + reply_tokens)

    def note_token(self) -> None:
        if self.first_token_s is None:
            self.first_token_s = time.monotonic() - self.began


class UsageMetrics:
    """The counters of all requests that have ended."""

    def __init__(self, registry: CollectorRegistry) -> None:
        names = Labels._fields
        self._requests = Counter(metrics.ENDPOINT_REQUESTS, "Requests.", [*names, "outcome"], registry=registry)
        self._prompt = Counter(metrics.ENDPOINT_PROMPT_TOKENS, "Prompt tokens.", names, registry=registry)
        self._reply = Counter(metrics.ENDPOINT_REPLY_TOKENS, "Reply tokens.", names, registry=registry)
        self._estimated = Counter(metrics.ENDPOINT_ESTIMATED_TOKENS, "Estimated tokens.", names, registry=registry)
        self._spilled = Counter(metrics.ENDPOINT_SPILLED, "Requests answered elsewhere.", names, registry=registry)
        self._first_token = Histogram(
            metrics.ENDPOINT_FIRST_TOKEN, "Time to first token.", names, registry=registry, buckets=_BUCKETS_S
        )
        self._unauthorized = Counter(metrics.ENDPOINT_UNAUTHORIZED, "Requests without a key.", registry=registry)
        self._outcomes: dict[Labels, set[str]] = {}

    def count_unauthorized(self) -> None:
        self._unauthorized.inc()

    def record(self, labels: Labels, outcome: str, usage: Usage, *, spilled: bool) -> None:
        self._outcomes.setdefault(labels, set()).add(outcome)
        self._requests.labels(*labels, outcome).inc()
        self._prompt.labels(*labels).inc(usage.prompt_tokens)
        self._reply.labels(*labels).inc(usage.reply_tokens)
        self._estimated.labels(*labels).inc(0 if usage.is_exact else usage.prompt_tokens + usage.reply_tokens)
        self._spilled.labels(*labels).inc(spilled)
        first_token = self._first_token.labels(*labels)
        if usage.first_token_s is not None:
            first_token.observe(usage.first_token_s)

    def keep_only(self, tenants: Container[str], deployments: Container[str]) -> None:
        """Drops the series of those that have left the config."""
        for labels in list(self._outcomes):
            if (labels.tenant and labels.tenant not in tenants) or (
                labels.deployment and labels.deployment not in deployments
            ):
                for outcome in self._outcomes.pop(labels):
                    self._requests.remove(*labels, outcome)
                for metric in (self._prompt, self._reply, self._estimated, self._spilled, self._first_token):
                    metric.remove(*labels)
