"""The plugin's series on vLLM's `/metrics`. Their names and meanings are those of `specfleet_api.metrics`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from specfleet_store import savings
from specfleet_vllm.adapters import Adapters
from specfleet_vllm.capture import Capture
from specfleet_vllm.channel import Channel, Stats
from specfleet_vllm.engine_setup import Setup
from specfleet_vllm.failed_requests import FailedRequests
from specfleet_vllm.target_check import TargetCheck

K = "specfleet_speculation_k"
LEVEL_COST = "specfleet_speculation_level_cost_ratio"
POLICY = "specfleet_policy_info"
DRAFT = "specfleet_draft_info"
ADAPTER = "specfleet_adapter_info"
PLUGIN = "specfleet_vllm_plugin_info"
TRIALS = "specfleet_speculation_trials_total"
TRIALS_PER_POSITION = "specfleet_speculation_trials_per_pos_total"
HITS = "specfleet_speculation_hits_total"
DECODE_SECONDS = "specfleet_decode_seconds_total"
PLAIN_SECONDS = "specfleet_decode_plain_seconds_total"
BUSY_SECONDS = "specfleet_busy_seconds_total"
SAVED_SECONDS = "specfleet_speculation_saved_seconds_total"
SPENT_SECONDS = "specfleet_speculation_spent_seconds_total"
DRAFT_KV_SHARE = "specfleet_draft_kv_share_ratio"
CAPTURE = "specfleet_capture_info"
CAPTURED_TOKENS = "specfleet_captured_tokens_total"
CAPTURE_LOST_TOKENS = "specfleet_capture_lost_tokens_total"
BITS_PER_BYTE = "specfleet_target_bits_per_byte"
WITHHELD = "specfleet_target_withheld"
KNOWS_TENANTS = "specfleet_knows_tenants"
FAILED = "specfleet_requests_failed_total"

_STEPS = (1, 1.5, 2, 3, 4, 5, 7.5)
TOKEN_BUCKETS_S = [round(step * 10**power, 6) for power in range(-3, 1) for step in _STEPS]
REQUEST_BUCKETS_S = [round(step * 10**power, 6) for power in range(-2, 3) for step in _STEPS]
BUCKETS_S = {
    "time_to_first_token": REQUEST_BUCKETS_S,
    "inter_token_latency": TOKEN_BUCKETS_S,
    "request_latency": REQUEST_BUCKETS_S,
}
"""For vLLM's `--custom-histogram-buckets`. Its own are too far apart to tell whether an objective is met."""


class PluginCollector(Collector):
    """Reads the scheduler's counts at each scrape. `draft` has the labels of the draft model, if one is loaded."""

    def __init__(
        self,
        model_name: str,
        channel: Channel,
        setup: Setup,
        draft: Mapping[str, str] | None,
        *,
        capture: Capture | None = None,
        adapters: Adapters | None = None,
        check: TargetCheck | None = None,
        failed: FailedRequests | None = None,
        knows_tenants: bool = False,
    ) -> None:
        self._model_name = model_name
        self._channel = channel
        self._setup = setup
        self._draft = draft
        self._capture = capture
        self._adapters = adapters
        self._check = check
        self._failed = failed
        self._knows_tenants = knows_tenants

    def collect(self) -> Iterator[Metric]:
        policy = self._channel.read_policy()
        stats = self._channel.read_stats()
        reason = self._setup.fixed_because
        k = policy.max_length(self._setup.largest_k, ngram=False) if self._draft else 0

        yield self._gauge(PLUGIN, "Whether K can change.", 1, live="false" if reason else "true", reason=reason or "")
        fields = {name: str(value).lower() for name, value in asdict(policy).items()}
        del fields["max_bits_per_byte"]  # It matters only until the server serves.
        yield self._gauge(POLICY, "The policy in force.", 1, **fields)
        yield self._gauge(K, "The draft depth in force.", k)
        if self._draft:
            yield self._gauge(DRAFT, "The draft in force.", 1, **self._draft)
        if self._draft and stats.level_cost is not None:
            text = "What a level of draft adds to a step, as a share of a plain step."
            yield self._gauge(LEVEL_COST, text, stats.level_cost)

        yield self._counter(TRIALS, "Positions that verification reached and the draft model guessed.", stats.trials)
        yield self._counter(HITS, "Trials in which the draft model was right.", stats.hits)
        yield self._counter(DECODE_SECONDS, "Time in steps that only decode.", stats.decode_s)
        yield self._counter(PLAIN_SECONDS, "What plain decoding would have taken for those steps.", stats.plain_s)
        by_position = CounterMetricFamily(
            TRIALS_PER_POSITION, "Trials at each depth of a draft, from 0.", labels=["model_name", "position"]
        )
        for position, trials in enumerate(stats.trials_per_position[: max(1, self._setup.largest_k)]):
            by_position.add_metric([self._model_name, str(position)], trials)
        yield by_position
        if not reason:  # with a fixed K, no step is timed
            yield from self._savings(stats)

        if self._knows_tenants:
            yield self._gauge(KNOWS_TENANTS, "Whether it keeps tenants apart.", 1)
        check = self._check
        if check and check.is_done:
            yield self._gauge(WITHHELD, "Whether the target's score keeps the replica from serving.", check.withheld)
        if check and check.bits_per_byte is not None:
            yield self._gauge(BITS_PER_BYTE, "The target's score.", check.bits_per_byte)
        if self._failed:
            yield self._counter(FAILED, "Requests that ended in an error of the server's.", self._failed.total)

        if self._adapters:
            family = GaugeMetricFamily(ADAPTER, "Each LoRA adapter, and whether it has loaded.")
            for labels in self._adapters.series():
                family.add_sample(ADAPTER, {"model_name": self._model_name} | labels, 1)
            yield family

        capture = self._capture
        if capture:
            yield self._gauge(CAPTURE, "Whether replies are captured.", 1, **capture.labels)
            yield self._counter(CAPTURED_TOKENS, "Reply tokens written to the store.", capture.captured_tokens)
            yield self._counter(CAPTURE_LOST_TOKENS, "Reply tokens sampled and then lost.", capture.lost_tokens)

    def _savings(self, stats: Stats) -> Iterator[Metric]:
        yield self._counter(BUSY_SECONDS, "Time in steps.", stats.savings.busy_s)
        for name, text, values in (
            (SAVED_SECONDS, "An estimate of what accepted tokens would have taken.", stats.savings.saved_s),
            (SPENT_SECONDS, "An estimate of what proposing and verifying took.", stats.savings.spent_s),
        ):
            family = CounterMetricFamily(name, text, labels=["model_name", "source"])
            for source, seconds in zip(savings.SOURCES, values, strict=True):
                family.add_metric([self._model_name, source], seconds)
            yield family
        if stats.draft_kv_share is not None:
            yield self._gauge(
                DRAFT_KV_SHARE, "The share of the room for KV that the draft takes.", stats.draft_kv_share
            )

    def _gauge(self, name: str, text: str, value: float, /, **labels: str) -> Metric:
        family = GaugeMetricFamily(name, text, labels=["model_name", *labels])
        family.add_metric([self._model_name, *labels.values()], value)
        return family

    def _counter(self, name: str, text: str, value: float) -> Metric:
        family = CounterMetricFamily(name, text, labels=["model_name"])
        family.add_metric([self._model_name], value)
        return family
