"""The metrics on an engine's `/metrics`. Each has the label `model_name`.

To add one:
1. Declare its name in `specfleet_api.metrics`.
2. Add a field to the engine's `Stats`, and update it where the event happens.
3. Add a row to `COUNTERS` or `GAUGES` below.

A histogram over requests goes in `RequestMetrics` instead, and `RequestTimer` observes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from specfleet_api import metrics as names
from specfleet_api.generation import FinishReason
from specfleet_api.metrics import REQUEST_BUCKETS_S, TOKEN_BUCKETS_S
from specfleet_api.settings import EngineSettings
from specfleet_engine.util.stats import Stats
from specfleet_store.savings import SOURCES

if TYPE_CHECKING:
    from specfleet_engine.core.engine import Engine


class Stat(NamedTuple):
    """A metric that is read from the engine's `Stats` at each scrape."""

    name: str
    help: str
    read: Callable[[Stats], float | dict[str, float] | None]
    """Returns the value, or a value for each value of `label`, or None to leave the metric out."""
    label: str | None = None


def _by_position(counts: list[int]) -> dict[str, float]:
    return {str(position): count for position, count in enumerate(counts)}


def _by_source(seconds: list[float]) -> dict[str, float]:
    return dict(zip(SOURCES, seconds, strict=True))


def _usage_by_tier(stats: Stats) -> dict[str, float]:
    usage = {"device": stats.kv_usage, "cached": stats.cached_pages / max(1, stats.kv_pages)}
    if stats.host_pages:
        usage["host"] = stats.host_used / stats.host_pages
    return usage


COUNTERS = (
    Stat(names.PROMPT_TOKENS, "Prompt tokens.", lambda s: s.prompt_tokens),
    Stat(names.GENERATION_TOKENS, "Generated tokens.", lambda s: s.generation_tokens),
    Stat(names.PREEMPTIONS, "Times that a request gave up its KV.", lambda s: s.preemptions),
    Stat(names.PREFIX_QUERIES, "Prompt tokens that were looked up in the prefix cache.", lambda s: s.prefix_queries),
    Stat(names.PREFIX_HITS, "Prompt tokens that were found there, in either tier.", lambda s: s.prefix_hits),
    Stat(names.SWAPPED_OUT, "Pages copied to the host tier.", lambda s: s.swapped_out),
    Stat(names.SWAPPED_IN, "Pages copied back from the host tier.", lambda s: s.swapped_in),
    Stat(names.EVICTED_TOKENS, "Tokens that eviction dropped from the target's cache.", lambda s: s.evicted_tokens),
    Stat(names.COMPACTION_SECONDS, "Time spent in choosing and dropping them.", lambda s: s.compaction_seconds),
    Stat(names.DRAFTS, "Drafts verified.", lambda s: s.drafts),
    Stat(names.DRAFT_TOKENS, "Draft tokens verified.", lambda s: s.draft_tokens),
    Stat(names.ACCEPTED_TOKENS, "Draft tokens accepted.", lambda s: s.accepted_tokens),
    Stat(names.TRIALS, "Positions that verification reached and the draft model guessed.", lambda s: s.trials),
    Stat(names.HITS, "Trials in which the draft model's first choice was right.", lambda s: s.hits),
    Stat(names.DECODE_SECONDS, "Time in steps that only decode.", lambda s: s.decode_seconds),
    Stat(names.PLAIN_SECONDS, "What plain decoding would have taken for those steps.", lambda s: s.plain_seconds),
    Stat(names.BUSY_SECONDS, "Time in steps.", lambda s: s.savings.busy_s),
    Stat(
        names.SAVED_SECONDS,
        "An estimate of what accepted tokens would have taken.",
        lambda s: _by_source(s.savings.saved_s),
        label="source",
    ),
    Stat(
        names.SPENT_SECONDS,
        "An estimate of what proposing and verifying took.",
        lambda s: _by_source(s.savings.spent_s),
        label="source",
    ),
    Stat(names.LATE_DRAFTS, "Drafts that a worker did not send in time.", lambda s: s.late_drafts),
    Stat(
        names.ACCEPTED_PER_POSITION,
        "Draft tokens accepted at each depth, from 0.",
        lambda s: _by_position(s.accepted_per_position),
        label="position",
    ),
    Stat(
        names.TRIALS_PER_POSITION,
        "Trials at each depth of a draft, from 0.",
        lambda s: _by_position(s.trials_per_position),
        label="position",
    ),
)

GAUGES = (
    Stat(names.RUNNING, "Requests in the batch.", lambda s: s.running),
    Stat(names.WAITING, "Requests that wait for a place.", lambda s: s.waiting + s.waiting_for_slot),
    Stat(names.KV_USAGE, "The share of KV pages that requests hold, from 0 to 1.", lambda s: s.kv_usage),
    Stat(names.KV_CAPACITY, "Target tokens that the KV pool holds.", lambda s: s.kv_tokens),
    Stat(names.HOST_CAPACITY, "Tokens that the host tier holds.", lambda s: s.prefix_tokens(s.host_pages) or None),
    Stat(names.TIER_USAGE, "The share of pages in each use.", _usage_by_tier, label="tier"),
    Stat(names.K, "The draft depth in force.", lambda s: s.k),
    Stat(names.LEVEL_COST, "What a level of draft adds to a step, as a share of a plain step.", lambda s: s.level_cost),
    Stat(names.DRAFT_KV_SHARE, "The share of the room for KV that the draft takes.", lambda s: s.draft_kv_share),
)


class RequestMetrics:
    """The histograms and counters that the server updates as requests come and go."""

    def __init__(self, registry: CollectorRegistry, model_name: str) -> None:
        def histogram(name: str, text: str, buckets: list[float]) -> Histogram:
            return Histogram(name, text, ["model_name"], registry=registry, buckets=buckets).labels(model_name)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, ["model_name", *labels], registry=registry)

        self.queue = histogram(names.QUEUE_TIME, "From arrival to the first step.", REQUEST_BUCKETS_S)
        self.first_token = histogram(names.TIME_TO_FIRST_TOKEN, "From arrival to the first token.", REQUEST_BUCKETS_S)
        self.whole = histogram(names.E2E_LATENCY, "From arrival to the last token.", REQUEST_BUCKETS_S)
        self.between_chunks = histogram(names.INTER_TOKEN_LATENCY, "Between two chunks of a reply.", TOKEN_BUCKETS_S)
        self.per_token = histogram(
            names.TIME_PER_OUTPUT_TOKEN, "A request's mean time for a token after its first chunk.", TOKEN_BUCKETS_S
        )
        self.refused = counter(names.REFUSED, "Requests turned away by a full queue.").labels(model_name)
        self.failed = counter(names.FAILED, "Requests that ended in an error of the server's.").labels(model_name)
        finished = counter(names.REQUEST_SUCCESS, "Requests that ran to their end.", "finished_reason")
        self.finished = {reason: finished.labels(model_name, reason.value) for reason in FinishReason}


class EngineCollector(Collector):
    """Exports `COUNTERS`, `GAUGES` and the engine's configuration.

    While the model loads, counters are zero and gauges are absent, since a zero would read as a measurement.
    """

    def __init__(self, settings: EngineSettings, get_engine: Callable[[], Engine | None]) -> None:
        self._model_name = settings.name
        self._get_engine = get_engine

    def collect(self) -> Iterator[Metric]:
        engine = self._get_engine()
        stats = Stats() if engine is None else engine.stats
        yield from self._read(COUNTERS, CounterMetricFamily, stats)
        if engine is not None:
            yield from self._read(GAUGES, GaugeMetricFamily, stats)
            yield from self._info_gauges(engine)

    def _read(
        self, table: tuple[Stat, ...], family_type: type[CounterMetricFamily | GaugeMetricFamily], stats: Stats
    ) -> Iterator[Metric]:
        for stat in table:
            value = stat.read(stats)
            if value is None:
                continue
            labels = ["model_name", stat.label] if stat.label else ["model_name"]
            family = family_type(stat.name, stat.help, labels=labels)
            if isinstance(value, dict):
                for label_value, sample in value.items():
                    family.add_metric([self._model_name, label_value], sample)
            else:
                family.add_metric([self._model_name], value)
            yield family

    def _info_gauges(self, engine: Engine) -> Iterator[Metric]:
        """Yields the gauges whose value is always 1 and whose labels carry the information."""
        block_tokens = engine.stats.kv_page_tokens
        shape = {"block_size": block_tokens, "num_gpu_blocks": engine.stats.kv_tokens // block_tokens}
        yield engine_gauge(self._model_name, names.CACHE_CONFIG, "The KV pool's shape.", 1, **shape)
        policy = {name: str(value).lower() for name, value in asdict(engine.policy).items()}
        policy["time_per_output_token_s"] = str(float(engine.policy.time_per_output_token_s))  # 0 and 0.0 are alike
        del policy["max_bits_per_byte"]  # It matters only until the replica serves.
        yield engine_gauge(self._model_name, names.POLICY, "The policy in force.", 1, **policy)
        yield engine_gauge(self._model_name, names.KNOWS_TENANTS, "Whether it keeps tenants apart.", 1)


def engine_counter(model_name: str, name: str, text: str, value: float) -> Metric:
    """Builds a counter with one sample."""
    family = CounterMetricFamily(name, text, labels=["model_name"])
    family.add_metric([model_name], value)
    return family


def engine_gauge(model_name: str, name: str, text: str, value: float, /, **labels: object) -> Metric:
    """Builds a gauge with one sample."""
    family = GaugeMetricFamily(name, text, labels=["model_name", *labels])
    family.add_metric([model_name, *map(str, labels.values())], value)
    return family
