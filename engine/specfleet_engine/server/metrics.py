"""The engine's `/metrics`: its counts, read at each scrape, and latencies timed as chunks reach the server."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.generation import Chunk, FinishReason
from specfleet_api.metrics import REQUEST_BUCKETS_S, TOKEN_BUCKETS_S
from specfleet_api.settings import EngineSettings
from specfleet_engine.util.stats import Stats
from specfleet_gateway.telemetry.request_log import RequestRecord

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine
    from specfleet_engine.scheduling.sequence import Sequence


def engine_gauge(model_name: str, name: str, text: str, value: float, /, **labels: object) -> Metric:
    family = GaugeMetricFamily(name, text, labels=["model_name", *labels])
    family.add_metric([model_name, *map(str, labels.values())], value)
    return family


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        def histogram(name: str, text: str, buckets: list[float]) -> Histogram:
            return Histogram(name, text, ["model_name"], registry=registry, buckets=buckets).labels(model_name)

        self.queue = histogram(names.QUEUE_TIME, "From arrival to the first step.", REQUEST_BUCKETS_S)
        self.first_token = histogram(names.TIME_TO_FIRST_TOKEN, "From arrival to the first token.", REQUEST_BUCKETS_S)
        self.whole = histogram(names.E2E_LATENCY, "From arrival to the last token.", REQUEST_BUCKETS_S)
        self.between_chunks = histogram(names.INTER_TOKEN_LATENCY, "Between two chunks of a reply.", TOKEN_BUCKETS_S)
        self.per_token = histogram(
            names.TIME_PER_OUTPUT_TOKEN, "A request's mean time for a token after its first chunk.", TOKEN_BUCKETS_S
        )
        refused = Counter(names.REFUSED, "Requests turned away by a full queue.", ["model_name"], registry=registry)
        self.refused = refused.labels(model_name)
        finished = Counter(
            names.REQUEST_SUCCESS,
            "Requests that ran to their end.",
            ["model_name", "finished_reason"],
            registry=registry,
        )
        self.finished = {reason: finished.labels(model_name, reason.value) for reason in FinishReason}


class RequestTimer:
    """Times one request, from its own creation."""

    sequence: Sequence

    def __init__(self, metrics: RequestMetrics) -> None:
        self._metrics = metrics
        self._arrived_at = self._first_at = self._last_at = time.monotonic()
        self._first_tokens: int | None = None

    def observe(self, chunk: Chunk) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._first_tokens is None:
            self._first_at, self._first_tokens = now, chunk.completion_tokens
            metrics.queue.observe((self.sequence.started_at or now) - self._arrived_at)
            metrics.first_token.observe(now - self._arrived_at)
        else:
            metrics.between_chunks.observe(now - self._last_at)
        self._last_at = now
        if chunk.finish_reason:
            metrics.finished[chunk.finish_reason].inc()
            metrics.whole.observe(now - self._arrived_at)
            if later_tokens := chunk.completion_tokens - self._first_tokens:
                metrics.per_token.observe((now - self._first_at) / later_tokens)

    def report(self, record: RequestRecord) -> None:
        if self._first_tokens is None:
            return
        sequence = self.sequence
        started = sequence.started_at or self._first_at
        record.phase("queue", self._arrived_at, started)
        prompt = {"prompt_tokens": sequence.prompt_tokens, "cached_tokens": sequence.cached_tokens}
        record.phase("prefill", started, self._first_at, **prompt)
        drafts = {"draft_tokens": sequence.drafted, "accepted_tokens": sequence.accepted}
        record.phase("decode", self._first_at, self._last_at, completion_tokens=sequence.output_tokens, **drafts)
        record.outcome = sequence.finish_reason.value if sequence.finish_reason else record.outcome


class EngineCollector(Collector):
    """Counters start at zero. Gauges are absent while the model loads, since a zero there would be a claim."""

    def __init__(self, settings: EngineSettings, engine: Callable[[], Engine | None]) -> None:
        self._settings = settings
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        engine = self._engine()
        yield from self._counters(Stats() if engine is None else engine.stats)
        if engine is not None:
            yield from self._gauges(engine)

    def _counters(self, stats: Stats) -> Iterator[Metric]:
        model = self._settings.model
        for name, text, value in (
            (names.PROMPT_TOKENS, "Prompt tokens.", stats.prompt_tokens),
            (names.GENERATION_TOKENS, "Generated tokens.", stats.generation_tokens),
            (names.PREEMPTIONS, "Times that a request gave up its KV.", stats.preemptions),
            (names.PREFIX_QUERIES, "Prompt tokens that were looked up in the prefix cache.", stats.prefix_queries),
            (names.PREFIX_HITS, "Prompt tokens that were found there, in either tier.", stats.prefix_hits),
            (names.SWAPPED_OUT, "Pages copied to the host tier.", stats.swapped_out),
            (names.SWAPPED_IN, "Pages copied back from the host tier.", stats.swapped_in),
            (names.EVICTED_TOKENS, "Tokens that eviction dropped from the target's cache.", stats.evicted_tokens),
            (names.COMPACTION_SECONDS, "Time spent in choosing and dropping them.", stats.compaction_seconds),
            (names.DRAFTS, "Drafts verified.", stats.drafts),
            (names.DRAFT_TOKENS, "Draft tokens verified.", stats.draft_tokens),
            (names.ACCEPTED_TOKENS, "Draft tokens accepted.", stats.accepted_tokens),
            (names.TRIALS, "Positions that verification reached and the draft model guessed.", stats.trials),
            (names.HITS, "Trials in which the draft model's first choice was right.", stats.hits),
            (names.DECODE_SECONDS, "Time in steps that only decode.", stats.decode_seconds),
            (names.PLAIN_SECONDS, "What plain decoding would have taken for those steps.", stats.plain_seconds),
            (names.LATE_DRAFTS, "Drafts that a worker did not send in time.", stats.late_drafts),
        ):
            counter = CounterMetricFamily(name, text, labels=["model_name"])
            counter.add_metric([model], value)
            yield counter
        for name, text, counts in (
            (names.ACCEPTED_PER_POSITION, "Draft tokens accepted at each depth, from 0.", stats.accepted_per_position),
            (names.TRIALS_PER_POSITION, "Trials at each depth of a draft, from 0.", stats.trials_per_position),
        ):
            by_depth = CounterMetricFamily(name, text, labels=["model_name", "position"])
            for position, count in enumerate(counts):
                by_depth.add_metric([model, str(position)], count)
            yield by_depth

    def _gauges(self, engine: Engine) -> Iterator[Metric]:
        gauge = partial(engine_gauge, self._settings.model)
        stats, policy = engine.stats, engine.policy
        yield gauge(names.RUNNING, "Requests in the batch.", stats.running)
        yield gauge(names.WAITING, "Requests that wait for a place.", stats.waiting)
        yield gauge(names.KV_USAGE, "The share of KV pages that requests hold, from 0 to 1.", stats.kv_usage)
        yield gauge(names.KV_CAPACITY, "Target tokens that the KV pool holds.", stats.kv_pages * stats.kv_page_tokens)
        yield gauge(
            names.CACHE_CONFIG,
            "The KV pool's shape.",
            1,
            block_size=stats.kv_page_tokens,
            num_gpu_blocks=stats.kv_pages,
        )
        tiers = GaugeMetricFamily(names.TIER_USAGE, "The share of pages in each use.", labels=["model_name", "tier"])
        tiers.add_metric([self._settings.model, "device"], stats.kv_usage)
        tiers.add_metric([self._settings.model, "cached"], stats.cached_pages / max(1, stats.kv_pages))
        if stats.host_pages:
            tiers.add_metric([self._settings.model, "host"], stats.host_used / stats.host_pages)
            yield gauge(
                names.HOST_CAPACITY, "Tokens that the host tier holds.", stats.host_pages * stats.kv_page_tokens
            )
        yield tiers
        yield gauge(names.K, "The draft depth in force.", stats.k)
        labels = {name: str(value).lower() for name, value in asdict(policy).items()}
        yield gauge(names.POLICY, "The policy in force.", 1, **labels)
        if (level_cost := stats.level_cost) is not None:
            yield gauge(
                names.LEVEL_COST, "What a level of draft adds to a step, as a share of a plain step.", level_cost
            )
