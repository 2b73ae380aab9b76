import math
from collections import Counter

from specfleet_api import metrics
from specfleet_operator.runtimes.pages import parse_specfleet
from tests.support.metric_names import ENDPOINTS, GATEWAYS, NAMES, ONLY_VLLM, WORKERS
from tests.support.server import Server

ENGINES = NAMES - ENDPOINTS - GATEWAYS - WORKERS - ONLY_VLLM
WITH_A_SWAP_OR_A_POOL = {metrics.DRAFT_SWAP, metrics.DRAFT_POOL, metrics.DRAFT_WORKERS}
WITH_CAPTURE = {metrics.CAPTURE, metrics.CAPTURED_TOKENS, metrics.CAPTURE_LOST_TOKENS}


def totals(server):
    result = Counter()
    for sample in server.samples():
        result[sample.name] += sample.value
    return result


def test_every_declared_metric_is_exported_with_the_model_name(server):
    samples = server.samples()
    exported = {s.name.removesuffix("_bucket").removesuffix("_count").removesuffix("_sum") for s in samples}
    assert exported == ENGINES - WITH_A_SWAP_OR_A_POOL - WITH_CAPTURE - {metrics.ADAPTER}
    assert {sample.labels["model_name"] for sample in samples} == {server.model}


def test_one_request_is_counted_once(server):
    before = totals(server)
    server.complete("Hello", 50)
    added = totals(server) - before
    assert (added[metrics.PROMPT_TOKENS], added[metrics.GENERATION_TOKENS], added[metrics.REQUEST_SUCCESS]) == (
        5,
        50,
        1,
    )
    spans = (metrics.QUEUE_TIME, metrics.TIME_TO_FIRST_TOKEN, metrics.E2E_LATENCY)
    assert [added[f"{name}_count"] for name in (*spans, metrics.TIME_PER_OUTPUT_TOKEN)] == [1] * 4
    queued, first, whole = (added[f"{name}_sum"] for name in spans)
    assert 0 < queued < first < whole
    assert 0 < added[f"{metrics.INTER_TOKEN_LATENCY}_count"] < 49
    assert abs(added[f"{metrics.TIME_PER_OUTPUT_TOKEN}_sum"] * 49 - (whole - first)) < 1e-6
    assert 0 < added[metrics.HITS] <= added[metrics.TRIALS]
    assert 0 < added[metrics.TRIALS_PER_POSITION] <= added[metrics.TRIALS]
    assert 0 < added[metrics.ACCEPTED_TOKENS] == added[metrics.ACCEPTED_PER_POSITION] <= added[metrics.DRAFT_TOKENS]


def test_the_operator_reads_all_that_it_needs_from_a_real_page(server):
    server.complete("Hello", 50)
    reading = parse_specfleet(server.http.get("/metrics").text)
    found = totals(server)
    assert reading.problem is None
    assert sum(reading.levels) == found[metrics.TRIALS_PER_POSITION]
    assert list(reading.levels) == sorted(reading.levels, reverse=True)
    assert reading.traffic.finished == found[metrics.REQUEST_SUCCESS]
    assert sum(reading.traffic.first_token.values()) == found[f"{metrics.TIME_TO_FIRST_TOKEN}_count"]
    assert list(reading.traffic.per_token) == [*metrics.TOKEN_BUCKETS_S, math.inf]


def test_a_prefix_hit_shows_in_usage_and_in_the_metrics(server):
    body = {"prompt": "A prompt of more than two whole pages.", "max_tokens": 1}
    before = totals(server)
    usages = [server.http.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
    added = totals(server) - before
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32]
    assert (added[metrics.PREFIX_QUERIES], added[metrics.PREFIX_HITS]) == (2 * 38, 32)
    tiers = {sample.labels["tier"]: sample.value for sample in server.samples() if sample.name == metrics.TIER_USAGE}
    assert tiers["device"] == tiers["host"] == 0 < tiers["cached"]


def test_an_awkward_name_stays_one_label(tmp_path, tiny):
    target, draft = (tmp_path / f'{role}",k="9"}} 1\nup{{a="\\é' for role in ("target", "draft"))
    target.symlink_to(tiny.target)
    draft.symlink_to(tiny.draft)
    with Server(tmp_path, str(target), f"--draft={draft}", "--k=3") as server:
        server.wait_ready().complete()
        names = {sample.labels["model_name"] for sample in server.samples() if sample.name in ENGINES}
        reading = parse_specfleet(server.http.get("/metrics").text)
    assert (names, reading.draft.model, reading.policy.k, reading.problem) == ({str(target)}, str(draft), 3, None)
