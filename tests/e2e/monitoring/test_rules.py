"""The rendered rules, run by `promtool test rules` on series with one sample every 30 s."""

import re
import subprocess

import pytest
import yaml

from specfleet_api import metrics
from specfleet_cli.cluster.monitoring import configuration
from specfleet_operator.controller.savings_metrics import savings_metrics
from tests.support.monitoring import EVERYTHING, dashboard, promtool, render
from tests.support.paths import ROOT
from tests.support.savings import HOUR_S, Books, working

pytestmark = pytest.mark.slow

CHAT = 'namespace="team", speculativedeployment="chat"'
OPERATOR = 'namespace="specfleet-system", pod="specfleet-operator-5d8f-{}"'


@pytest.fixture
def run(tmp_path):
    def run(series, *values, release="specfleet", **checks):
        rules = configuration.rules(render(*EVERYTHING, *values, release=release))
        (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
        inputs = [{"series": name, "values": samples} for name, samples in series.items()]
        case = {"interval": "30s", "input_series": inputs, **checks}
        (tmp_path / "test.yaml").write_text(
            yaml.safe_dump({"rule_files": ["rules.yaml"], "evaluation_interval": "30s", "tests": [case]})
        )
        done = subprocess.run([promtool(), "test", "rules", "test.yaml"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.fixture
def check(run):
    def check(alert, series, expected, *values, **options):
        """`expected` maps a minute to the summary of the one alert that fires then, or to None."""
        name, labels = alert
        link = f"docs/runbook.md#{name.lower()}"
        tests = [
            {
                "eval_time": f"{minute}m",
                "alertname": name,
                "exp_alerts": [{"exp_labels": labels, "exp_annotations": {"summary": summary, "runbook": link}}]
                * bool(summary),
            }
            for minute, summary in expected.items()
        ]
        run(series, *values, alert_rule_test=tests, **options)

    return check


def about_chat(name, action=None, severity="warning"):
    labels = {"namespace": "team", "speculativedeployment": "chat", "severity": severity}
    return name, labels | ({"specfleet_action": action} if action else {})


def engine(metric, pod="a", more=""):
    return f'{metric}{{{CHAT}, pod="chat-{pod}"{more}}}'


def counter(*spans):
    """A counter that, for each (minutes, step), grows by `step` every 30 s."""
    total = 0
    samples = [0]
    for minutes, step in spans:
        samples += [total := total + step for _ in range(2 * minutes)]
    return " ".join(map(str, samples))


def gauge(*spans):
    return " ".join(str(value) for minutes, value in spans for _ in range(2 * minutes))


LOW_ACCEPTANCE = about_chat("SpecfleetLowAcceptance", "fallback")
POOR = "The draft of team/chat is right 10% of the time."


def drafting(*spans, pod="a", fallback_below=0.25):
    """Each span is (minutes, K, trials, hits)."""
    return {
        f'specfleet_deployment_fallback_below{{{CHAT}, pod="op"}}': gauge((30, fallback_below)),
        engine("specfleet_speculation_k", pod): gauge(*((m, k) for m, k, _, _ in spans)),
        engine("specfleet_speculation_trials_total", pod): counter(*((m, trials) for m, _, trials, _ in spans)),
        engine("specfleet_speculation_hits_total", pod): counter(*((m, hits) for m, _, _, hits in spans)),
    }


@pytest.mark.parametrize("afterwards", [(10, 0, 10, 8), (10, 0, 0, 0)], ids=["the probe does well", "no trials"])
def test_low_acceptance_holds_through_the_fallback_that_it_causes_and_then_resolves(check, afterwards):
    series = drafting((8, 4, 1000, 100), (10, 0, 10, 1), afterwards)
    check(LOW_ACCEPTANCE, series, {4: None, 7: POOR, 17: POOR, 21: None})


@pytest.mark.parametrize(
    "series",
    [
        drafting((20, 4, 1000, 700)),
        drafting((20, 4, 10, 1)),
        drafting((20, 4, 0, 0)),
        drafting((1, 4, 1000, 100), (19, 0, 1000, 100)),
        drafting((20, 4, 100, 0)) | drafting((20, 4, 1000, 700), pod="b"),
        drafting((20, 4, 1000, 100), fallback_below=0.05),
        drafting((20, 4, 1000, 0), fallback_below=0),
        drafting((20, 4, 1000, 400), fallback_below=0.5),
    ],
    ids=[
        "good",
        "few trials",
        "no trials",
        "the operator fell back by itself",
        "pooled",
        "the spec accepts it",
        "the spec accepts any",
        "over the threshold",
    ],
)
def test_low_acceptance_stays_quiet(check, series):
    check(LOW_ACCEPTANCE, series, {7: None, 15: None})


def test_kv_near_full_is_the_mean_of_the_replicas_that_exist(check):
    alert = about_chat("SpecfleetKVNearFull", "scale-up")
    full = "Requests hold 95% of the KV pools of team/chat."
    a, b = (engine("vllm:kv_cache_usage_perc", pod) for pod in "ab")
    check(alert, {a: gauge((5, 0.95), (5, 0.5))}, {1: None, 4: full, 7: None})
    check(alert, {a: gauge((10, 0.95)), b: gauge((10, 0.2))}, {5: None})
    check(alert, {a: gauge((5, 0.95)) + " stale"}, {4: full, 6: None})
    check(alert, {'vllm:kv_cache_usage_perc{namespace="team", pod="vllm"}': gauge((10, 1))}, {5: None})


def test_slow_compaction_fires_for_the_worst_replica(check):
    a, b = (engine("specfleet_kv_compaction_seconds_total", pod) for pod in "ab")
    alert = about_chat("SpecfleetSlowCompaction")
    summary = "A replica of team/chat spends 10% of its time in evicting tokens."
    check(alert, {a: counter((20, 3)), b: counter((20, 0))}, {9: None, 15: summary})
    check(alert, {a: counter((20, 1)), b: counter((20, 1))}, {15: None})


def test_preemptions_fire_on_a_steady_rate_and_not_on_a_restart(check):
    alert = about_chat("SpecfleetPreemptions", "reduce-k")
    name = engine("vllm:num_preemptions_total")
    summary = "A replica of team/chat preempts 0.20 requests a second, on average."
    check(alert, {name: counter((10, 6), (5, 0))}, {4: None, 9: summary, 13: None})
    check(alert, {name: counter((15, 1))}, {12: None})
    check(alert, {name: gauge((5, 9000), (10, 0))}, {6: None, 12: None})


@pytest.mark.parametrize(
    ("name", "metric", "objective", "other"),
    [
        ("FirstToken", "vllm:time_to_first_token_seconds", "time_to_first_token", "time_per_output_token"),
        ("OutputTokens", "vllm:request_time_per_output_token_seconds", "time_per_output_token", "time_to_first_token"),
    ],
)
def test_the_99th_percentile_is_held_against_the_resources_own_slo(check, name, metric, objective, other):
    def requests(fast, slow, beyond=0):
        counts = {"0.1": fast, "0.2": fast, "0.3": fast + slow, "+Inf": fast + slow + beyond}
        buckets = {engine(f"{metric}_bucket", more=f', le="{le}"'): counter((10, n)) for le, n in counts.items()}
        return buckets | {engine(f"{metric}_count"): counter((10, counts["+Inf"]))}

    def slo(seconds, objective=objective, of=CHAT):
        return {f'specfleet_deployment_slo_seconds{{{of}, objective="{objective}", pod="op"}}': gauge((10, seconds))}

    alert = about_chat(f"SpecfleetSlow{name}", "scale-up")
    summary = f"The p99 {objective.replace('_', ' ')} of team/chat is over 200ms, and misses its SLO."
    check(alert, requests(98, 2) | slo(0.15), {2: None, 6: summary})
    check(alert, requests(98, 2) | slo(0.2), {6: summary})
    check(alert, requests(98, 0, 2) | slo(0.3), {6: summary.replace("200ms", "300ms")})
    for quiet in (
        requests(0, 100) | slo(0.25),
        requests(100, 0) | slo(0.05),
        requests(98, 2) | slo(0.3),
        requests(995, 5) | slo(0.15),
        requests(0, 1) | slo(0.15),
        requests(0, 0) | slo(0.15),
        requests(98, 2) | slo(0.15, other) | slo(0.15, of=CHAT.replace("team", "another")),
    ):
        check(alert, quiet, {6: None})


GPU_LABELS = pytest.mark.parametrize(
    "labels",
    [
        'namespace="gpu-operator", pod="dcgm-x", exported_namespace="{}", exported_pod="chat-a", gpu="0"',
        'namespace="{}", pod="chat-a", gpu="0"',
    ],
    ids=["the exporter's default", "honorLabels"],
)


def gpu(labels, namespace="team", **fields):
    series = {f"DCGM_FI_DEV_{name}{{{labels.format(namespace)}}}": gauge((40, v)) for name, v in fields.items()}
    return series | {engine("up"): gauge((40, 1))}


@GPU_LABELS
def test_gpu_memory_is_traced_to_the_resource(check, labels):
    alert = about_chat("SpecfleetGPUMemoryNearFull")
    summary = "A GPU of team/chat has 99% of its memory in use."
    check(alert, gpu(labels, FB_USED=79200, FB_FREE=800), {4: None, 6: summary})
    check(alert, gpu(labels, FB_USED=73600, FB_FREE=6400), {6: None})
    check(alert, gpu(labels, "another", FB_USED=79200, FB_FREE=800), {6: None})


@GPU_LABELS
def test_idle_gpus_ask_for_no_replica(check, labels):
    alert = about_chat("SpecfleetIdleGPUs", severity="info")
    summary = "The GPUs of team/chat are busy 2% of the time. Fewer replicas may do."
    check(alert, gpu(labels, GPU_UTIL=2), {29: None, 31: summary})
    check(alert, gpu(labels, GPU_UTIL=40), {31: None})
    check(alert, gpu(labels, "another", GPU_UTIL=2), {31: None})


@pytest.mark.parametrize("name", ["Memory", "utilisation"])
def test_the_dashboard_finds_a_resources_gpus(run, name):
    [panel] = (panel for panel in dashboard()["panels"] if panel["title"].lower() == f"gpu {name.lower()}")
    expr = panel["targets"][0]["expr"].replace("$namespace", "team").replace("$speculativedeployment", "chat")
    for labels in GPU_LABELS.args[1]:
        fields = {"GPU_UTIL": 25, "FB_USED": 1, "FB_FREE": 3}
        found = [{"labels": '{namespace="team", pod="chat-a", gpu="0"}', "value": 0.25}]
        run(
            gpu(labels, **fields) | gpu(labels, "another", **fields),
            promql_expr_test=[{"expr": expr, "eval_time": "1m", "exp_samples": found}],
        )


def test_the_dashboard_shows_what_a_resource_has_learned(run):
    series = {}
    for of, scale in ((CHAT, 1), (CHAT.replace("chat", "another"), 2)):
        for pod in ("a", "b"):  # two engines, and two operators during a change of leader
            labels = f'{of}, pod="{pod}"'
            series[f"specfleet_deployment_draft_version{{{labels}}}"] = f"{scale}x4"
            series[f"{metrics.CAPTURED_TOKENS}{{{labels}}}"] = "0+300x4"
            series[f"{metrics.CAPTURE_LOST_TOKENS}{{{labels}}}"] = "0+30x4"
            for version, acceptance, speedup in ((0, 0.25, 1.5), (1, 0.5, 2)):
                of_version = f'{{{labels}, version="{version}"}}'
                series[f"specfleet_deployment_draft_acceptance{of_version}"] = f"{acceptance * scale}x4"
                series[f"specfleet_deployment_draft_speedup{of_version}"] = f"{speedup * scale}x4"
    expected = {
        "Draft version": [{"{}": 1}],
        "Acceptance by version": [{'{version="0"}': 0.25, '{version="1"}': 0.5}],
        "Speed-up by version": [{'{version="0"}': 1.5, '{version="1"}': 2}],
        "Captured tokens a second": [{"{}": 20}, {"{}": 2}],
    }
    run(series, promql_expr_test=panel_checks(expected))


def panel_checks(expected):
    """`expected` has, by a panel's title, the samples of each of its queries."""
    panels = {panel["title"]: panel for panel in dashboard()["panels"]}
    checks = []
    for title, results in expected.items():
        for target, result in zip(panels[title]["targets"], results, strict=True):
            expr = target["expr"].replace("$namespace", "team").replace("$speculativedeployment", "chat")
            samples = [{"labels": labels, "value": value} for labels, value in result.items()]
            checks.append({"expr": expr.replace("$__rate_interval", "1m"), "eval_time": "2m", "exp_samples": samples})
    return checks


def test_the_dashboard_shows_the_savings_that_the_operator_exports(run):
    books = Books(working(busy=1, draft=0.5, lookup=-0.25), cost={"hourlyPrice": 2})
    savings = books.run(HOUR_S, interval=HOUR_S)
    ledgers = [(["team", "chat", pod], savings) for pod in ("a", "b")]  # two operators during a change of leader
    series = {}
    for family in savings_metrics(ledgers, ["namespace", "speculativedeployment", "pod"], books.now):
        for sample in family.samples:
            labels = ", ".join(f'{name}="{value}"' for name, value in sample.labels.items())
            series[f"{sample.name}{{{labels}}}"] = f"{float(sample.value)}x4"
    by_source = {'{source="draft"}': 0.5, '{source="lookup"}': -0.25, '{source="learning"}': 0}
    expected = {
        "Device-hours, used and saved": [{"{}": value} for value in (1, 0.25, 0, 0)],
        "Money, used and saved": [{"{}": value} for value in (2, 0.5, 0, 0)],
        "Device-hours saved against plain decoding": [by_source],
        "The draft earns its memory": [{"{}": 1}],
    }
    run(series, promql_expr_test=panel_checks(expected))


def test_no_ready_replica_fires_only_when_one_is_wanted(check):
    alert = about_chat("SpecfleetNoReadyReplica", severity="critical")
    ready, desired = (f'specfleet_deployment_{name}_replicas{{{CHAT}, pod="op"}}' for name in ("ready", "desired"))
    summary = "team/chat has no replica that can serve."
    check(alert, {ready: gauge((8, 0), (4, 1)), desired: gauge((12, 2))}, {4: None, 7: summary, 9: None})
    check(alert, {ready: gauge((12, 0)), desired: gauge((12, 0))}, {7: None})


def condition(kind, reason, samples, of=CHAT):
    return {f'specfleet_deployment_condition{{{of}, pod="op", condition="{kind}", reason="{reason}"}}': samples}


def test_a_canarys_poor_acceptance_moves_nothing(check):
    series = {
        name.replace('"chat-a"', '"chat-a", canary="true"'): each for name, each in drafting((8, 4, 1000, 100)).items()
    }
    check(LOW_ACCEPTANCE, series, {7: None})


def test_a_stall_fires_with_its_reason_and_is_not_also_called_degraded(check):
    series = condition("Stalled", "OutOfMemory", gauge((20, 1)) + " stale")
    series |= condition("Degraded", "OutOfMemory", gauge((20, 1)) + " stale")
    series |= condition("Stalled", "AsExpected", "_x40 " + gauge((5, 0)))
    series |= condition("Degraded", "Evicted", gauge((1, 1)), of=CHAT.replace("team", "another"))
    alert = about_chat("SpecfleetStalled", severity="critical")
    check(alert, series, {1: None, 3: "team/chat is stalled: OutOfMemory.", 22: None})
    check(about_chat("SpecfleetDegraded"), series, {18: None})


def test_degraded_fires_only_if_it_lasts_and_even_if_its_reason_changes(check):
    alert = about_chat("SpecfleetDegraded")
    well = condition("Stalled", "AsExpected", gauge((20, 0)))
    evicted = condition("Degraded", "Evicted", gauge((10, 1)) + " stale")
    refused = condition("Degraded", "DraftRefused", "_x20 " + gauge((10, 1)))
    check(alert, well | evicted | refused, {14: None, 16: "team/chat falls short of its spec: DraftRefused."})
    check(alert, well | evicted, {16: None})


def test_an_endpoint_that_is_stalled_or_degraded_fires_with_its_reason(check):
    def holds(kind, reason):
        labels = f'namespace="team", speculativeendpoint="llm", condition="{kind}", reason="{reason}"'
        return {f"specfleet_endpoint_condition{{{labels}}}": gauge((20, 1))}

    about = {"namespace": "team", "speculativeendpoint": "llm"}
    degraded = "SpecfleetEndpointDegraded", about | {"severity": "warning"}
    series = holds("Degraded", "KeyShared")
    check(degraded, series, {14: None, 16: "The endpoint team/llm falls short of its spec: KeyShared."})
    series |= holds("Stalled", "KeyShared")
    check(degraded, series, {16: None})
    stalled = "SpecfleetEndpointStalled", about | {"severity": "critical"}
    check(stalled, series, {1: None, 3: "The endpoint team/llm is stalled: KeyShared."})


def operator(pod="a", leader=1, age=4, ok=6, error=0):
    labels = OPERATOR.format(pod)
    return {
        f"specfleet_operator_leader{{{labels}}}": gauge((20, leader)),
        f"specfleet_operator_oldest_pass_age_seconds{{{labels}}}": gauge((20, age)),
        f'specfleet_operator_passes_total{{{labels}, result="ok"}}': counter((20, ok)),
        f'specfleet_operator_passes_total{{{labels}, result="error"}}': counter((20, error)),
    }


def test_a_stuck_operator(check):
    alert = "SpecfleetOperatorStuck", {"namespace": "specfleet-system", "severity": "critical"}
    summary = "The operator specfleet has no leader, has left a resource without a pass, or fails every pass."
    another_release = {name.replace("specfleet-operator", "b-operator"): v for name, v in operator().items()}
    for stuck in (operator(age=90), operator(leader=0), operator(ok=0, error=6), another_release):
        check(alert, stuck, {2: None, 6: summary})
    for well in (operator() | operator("b", leader=0, age=0, ok=0), operator(error=1), operator(ok=0, age=0)):
        check(alert, well, {6: None})
    check(alert, operator(age=90), {6: None}, "operator.interval=100")


@pytest.mark.parametrize(
    "release", ["a.b", *("r" * length for length in (37, 38, 47, 48, 49, 53))], ids=lambda name: str(len(name))
)
def test_the_operators_pods_are_found_however_their_names_are_cut(check, release):
    def pods_of(release):
        pod = f"{release}-operator-5d8f7c9b64-"[:58] + "x2k4z"
        return {name.replace("specfleet-operator-5d8f-a", pod): samples for name, samples in operator().items()}

    alert = "SpecfleetOperatorStuck", {"namespace": "specfleet-system", "severity": "critical"}
    summary = f"The operator {release} has no leader, has left a resource without a pass, or fails every pass."
    check(alert, pods_of(release), {6: None}, release=release)
    check(alert, pods_of(f"{release[0]}x{release[2:]}"), {6: summary}, release=release)


def test_alerts_that_never_reach_the_operator(check):
    alert = "SpecfleetAlertsNotDelivered", {"namespace": "specfleet-system", "severity": "warning"}
    summary = "Alerts with an action are firing, and the operator specfleet has accepted none."
    full = {engine("vllm:kv_cache_usage_perc"): gauge((20, 1))}

    def answered(code):
        return {f'specfleet_operator_alert_requests_total{{{OPERATOR.format("a")}, code="{code}"}}': counter((20, 1))}

    check(alert, full, {11: None, 14: summary})
    check(alert, full | answered(401), {14: summary})
    check(alert, full | answered(200), {14: None})
    check(alert, {}, {14: None})


def test_an_alert_follows_its_values(check):
    series = {engine("vllm:kv_cache_usage_perc"): gauge((10, 0.6))}
    values = [
        f"monitoring.rules.alerts.kvNearFull.{v}" for v in ("threshold=0", "for=6m", "action=none", "severity=1x")
    ]
    alert = about_chat("SpecfleetKVNearFull", severity="1x")
    summary = "Requests hold 60% of the KV pools of team/chat."
    check(alert, series, {5: None, 7: summary}, *values)
    check(alert, series, {7: None}, *values, "monitoring.rules.alerts.kvNearFull.enabled=false")
    check(alert, series, {7: summary}, *values, "operator.watchNamespace=team")
    check(alert, series, {7: None}, *values, "operator.watchNamespace=another")


def test_each_alert_links_to_its_own_section_of_the_runbook():
    [group] = configuration.rules(render(*EVERYTHING, "monitoring.rules.runbookUrl=https://example.com/r"))["groups"]
    headings = re.findall(r"^## (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    links = {rule["alert"]: rule["annotations"]["runbook_url"] for rule in group["rules"]}
    assert links == {heading: f"https://example.com/r#{heading.lower()}" for heading in headings}
