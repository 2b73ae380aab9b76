"""Reads the `/metrics` pages of engines and gateways. Both runtimes export the same names, so they share a reader."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from specfleet_api import metrics
from specfleet_api.adapters import AdapterChoice, AdapterState
from specfleet_api.policy import Mode, Policy
from specfleet_api.settings import DraftChoice, DraftQuantization
from specfleet_operator.runtimes.prometheus import is_usable, read_histogram, read_samples, read_series
from specfleet_operator.runtimes.reading import (
    AdapterReport,
    CaptureState,
    DraftAttempt,
    GatewayReading,
    Reading,
    ReplicaLoad,
    SavingsCounts,
    SpeculationCounts,
    SplitCount,
    Traffic,
)

_LOAD = (metrics.KV_USAGE, metrics.RUNNING, metrics.WAITING)
_SPECULATION = (metrics.TRIALS, metrics.HITS, metrics.DECODE_SECONDS, metrics.PLAIN_SECONDS)
_TRAFFIC = (metrics.GENERATION_TOKENS, metrics.PREEMPTIONS)
_SAVINGS = (metrics.BUSY_SECONDS, metrics.SAVED_SECONDS, metrics.SPENT_SECONDS)
_INFO = (
    metrics.POLICY,
    metrics.DRAFT,
    metrics.DRAFT_SWAP,
    metrics.DRAFT_POOL,
    metrics.PLUGIN,
    metrics.CAPTURE,
    metrics.ADAPTER,
)
_REQUESTS = (metrics.REQUEST_SUCCESS, metrics.FAILED, metrics.REFUSED, metrics.ADMISSION_REJECTIONS)
_FIRST_TOKEN_SUM = f"{metrics.TIME_TO_FIRST_TOKEN}_sum"
_BETWEEN_TOKENS_SUM = f"{metrics.INTER_TOKEN_LATENCY}_sum"
_OPTIONAL = (
    metrics.PROMPT_TOKENS,
    metrics.PREFIX_HITS,
    _FIRST_TOKEN_SUM,
    _BETWEEN_TOKENS_SUM,
    metrics.LEVEL_COST,
    metrics.CAPTURED_TOKENS,
    metrics.BITS_PER_BYTE,
    metrics.WITHHELD,
    metrics.KNOWS_TENANTS,
)
_SHORT_SERIES = (*_LOAD, *_SPECULATION, *_TRAFFIC, *_SAVINGS, metrics.DRAFT_KV_SHARE, *_INFO, *_REQUESTS, *_OPTIONAL)
"""Only these go through the library's parser, which is too slow for the long series that fill most of a page."""
_RATIOS = (metrics.DRAFT_KV_SHARE, metrics.KV_USAGE, metrics.LEVEL_COST)
"""The series of these are averaged. Those of any other metric are added."""
_OBJECTIVE_LABEL = "time_per_output_token_s"
_TEXT_LIMIT = 1000
"""The most characters of a label that reach a condition."""


class _Page:
    """An engine's page, with one value for each metric, whatever its `engine` and `finished_reason` labels."""

    def __init__(self, text: str) -> None:
        self.text = text
        samples = read_samples("\n".join(line for line in text.split("\n") if line.startswith(_SHORT_SERIES)))
        series = defaultdict(list)
        for sample in samples:
            series[sample.name].append(sample.value)
        self.values = {
            name: fmean(values) if name in _RATIOS else sum(values)
            for name, values in series.items()
            if all(map(is_usable, values))
        }
        # An info series that no longer holds may stay on the page with the value 0.
        self.labels = {sample.name: sample.labels for sample in samples if sample.value == 1}
        ends = [sample for sample in samples if sample.name == metrics.REQUEST_SUCCESS]
        self.errors = sum(sample.value for sample in ends if sample.labels.get("finished_reason") == "error")
        """The failed requests that vLLM counts among its successes."""
        self.adapters = [sample.labels for sample in samples if (sample.name, sample.value) == (metrics.ADAPTER, 1)]
        self.by_source = {(s.name, s.labels["source"]): s.value for s in samples if "source" in s.labels}

    def has(self, *names: str) -> bool:
        return self.values.keys() >= set(names)


def parse_specfleet(text: str) -> Reading:
    """Reads the bundled engine's page, with its counters as totals. Raises ValueError if it cannot be read."""
    page = _Page(text)
    swap = page.labels.get(metrics.DRAFT_SWAP)
    pool = page.labels.get(metrics.DRAFT_POOL)
    return replace(
        _reading(page, required=(*_LOAD, *_SPECULATION), refused=metrics.REFUSED),
        attempt=DraftAttempt(_draft_choice(swap), swap.get("error", "")[:_TEXT_LIMIT]) if swap else None,
        pool=tuple(filter(None, pool.get("workers", "").split(","))) if pool else None,
    )


def parse_vllm(text: str) -> Reading:
    """Reads the page of vLLM with the plugin, with its counters as totals. Raises ValueError if it cannot be read."""
    page = _Page(text)
    plugin = page.labels.get(metrics.PLUGIN, {})
    fixed_because = None
    if plugin.get("live") == "false":
        fixed_because = plugin.get("reason", "")[:_TEXT_LIMIT] or "see the pod's log"
    return replace(
        _reading(page, required=(*_LOAD, *_SPECULATION, metrics.PLUGIN), refused=metrics.ADMISSION_REJECTIONS),
        fixed_because=fixed_because,
    )


def parse_gateway(text: str) -> GatewayReading:
    """Reads a gateway's page, each metric summed over its labels. Raises ValueError if it cannot be read."""
    sums: dict[str, float] = {}
    samples = [sample for sample in read_samples(text) if is_usable(sample.value)]
    for sample in samples:
        sums[sample.name] = sums.get(sample.name, 0) + sample.value
    split = tuple(
        SplitCount(sample.labels.get("replica", ""), sample.labels.get("outcome", ""), sample.value)
        for sample in samples
        if sample.name == metrics.SPLIT
    )
    return GatewayReading(sums.get(metrics.HELD, 0), sums.get(metrics.OPEN), sums.get(metrics.ENDED), split)


def _reading(page: _Page, *, required: tuple[str, ...], refused: str) -> Reading:
    """What every runtime reports. `refused` is the counter of requests that a full queue has turned away."""
    values = page.values
    policy_labels = page.labels.get(metrics.POLICY, {})
    policy = _policy(policy_labels)
    missing = [name for name in required if name not in values]
    if not policy:
        missing.append(metrics.POLICY)
    draft = page.labels.get(metrics.DRAFT)
    capture = page.labels.get(metrics.CAPTURE)
    load = None
    if page.has(*_LOAD):
        load = ReplicaLoad(values[metrics.KV_USAGE], int(values[metrics.RUNNING]), int(values[metrics.WAITING]))
    return Reading(
        load=load,
        work=SpeculationCounts(*(values[name] for name in _SPECULATION)) if page.has(*_SPECULATION) else None,
        level_cost=values.get(metrics.LEVEL_COST),
        policy=policy,
        takes_objective=_OBJECTIVE_LABEL in policy_labels,
        problem=f"no usable value for {', '.join(missing)}" if missing else None,
        levels=tuple(read_series(page.text, metrics.TRIALS_PER_POSITION, "position").values()) or None,
        traffic=_traffic(page, load, refused) if load else None,
        draft=_draft_choice(draft) if draft else None,
        capture=CaptureState(capture.get("state", ""), capture.get("reason", "")[:_TEXT_LIMIT]) if capture else None,
        adapters=tuple(map(_adapter_report, page.adapters)),
        savings=_savings(page),
        draft_kv_share=min(1, values[metrics.DRAFT_KV_SHARE]) if page.has(metrics.DRAFT_KV_SHARE) else None,
        bits_per_byte=values.get(metrics.BITS_PER_BYTE),
        withheld=bool(values.get(metrics.WITHHELD)),
        knows_tenants=bool(values.get(metrics.KNOWS_TENANTS)),
    )


def _savings(page: _Page) -> SavingsCounts | None:
    if not page.has(*_SAVINGS):
        return None
    return SavingsCounts(
        busy_s=page.values[metrics.BUSY_SECONDS],
        draft_saved_s=page.by_source.get((metrics.SAVED_SECONDS, "draft"), 0),
        draft_spent_s=page.by_source.get((metrics.SPENT_SECONDS, "draft"), 0),
        lookup_saved_s=page.by_source.get((metrics.SAVED_SECONDS, "lookup"), 0),
        lookup_spent_s=page.by_source.get((metrics.SPENT_SECONDS, "lookup"), 0),
    )


def _traffic(page: _Page, load: ReplicaLoad, refused: str) -> Traffic | None:
    if not page.has(*_TRAFFIC, metrics.REQUEST_SUCCESS):
        return None
    # Requests whose clients leave are counted nowhere, and so drop out of `arrived`.
    ended = page.values[metrics.REQUEST_SUCCESS]
    failed = page.values.get(metrics.FAILED)
    return Traffic(
        arrived=ended + load.running + load.waiting + page.values.get(refused, 0),
        finished=ended if failed is None else ended - page.errors,
        failed=failed,
        prompt_tokens=page.values.get(metrics.PROMPT_TOKENS, 0),
        cached_tokens=page.values.get(metrics.PREFIX_HITS, 0),
        first_token_s=page.values.get(_FIRST_TOKEN_SUM, 0),
        between_tokens_s=page.values.get(_BETWEEN_TOKENS_SUM, 0),
        tokens=page.values[metrics.GENERATION_TOKENS],
        preemptions=page.values[metrics.PREEMPTIONS],
        captured_tokens=page.values.get(metrics.CAPTURED_TOKENS, 0),
        first_token=read_histogram(page.text, metrics.TIME_TO_FIRST_TOKEN),
        per_token=read_histogram(page.text, metrics.TIME_PER_OUTPUT_TOKEN),
    )


def _draft_choice(labels: dict[str, str]) -> DraftChoice:
    quantization = DraftQuantization(labels.get("quantization", "auto"))
    return DraftChoice(labels.get("model", ""), labels.get("revision") or None, quantization, labels.get("learned", ""))


def _adapter_report(labels: dict[str, str]) -> AdapterReport:
    choice = AdapterChoice(labels.get("name", ""), labels.get("model", ""), labels.get("revision") or None)
    return AdapterReport(choice, AdapterState(labels.get("state", "")), labels.get("error", "")[:_TEXT_LIMIT])


def _policy(labels: dict[str, str]) -> Policy | None:
    try:
        return Policy(
            Mode(labels["mode"]),
            int(labels["k"]),
            probe=labels["probe"] == "true",
            lookup=labels["lookup"] == "true",
            time_per_output_token_s=float(labels.get(_OBJECTIVE_LABEL, 0)),
        )
    except (KeyError, ValueError):
        return None
