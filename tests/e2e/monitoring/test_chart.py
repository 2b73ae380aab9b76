"""The chart's monitoring objects, as Helm renders them and as the API server takes them."""

import json
import re
import shutil

import pytest
import yaml

from specfleet_api import metrics
from tests.support.monitoring import CHART, EVERYTHING, dashboard, define, helm_template, render
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

KINDS = {
    "podMonitor": "PodMonitor",
    "rules": "PrometheusRule",
    "alertmanagerConfig": "AlertmanagerConfig",
    "dashboard": "ConfigMap",
}


@pytest.mark.parametrize(("part", "kind"), KINDS.items())
def test_each_part_comes_alone_with_the_users_labels(part, kind):
    plain = {(found["kind"], found["metadata"]["name"]) for found in render()}
    rendered = render(f"monitoring.{part}.enabled=true", f"monitoring.{part}.labels.release=stack")
    added = [found for found in rendered if (found["kind"], found["metadata"]["name"]) not in plain]
    assert {(found["kind"], found["metadata"]["labels"]["release"]) for found in added} == {(kind, "stack")}


def test_vllm_exports_what_the_rules_and_the_dashboard_use_but_for_features_that_it_lacks():
    queries = json.dumps([render(*EVERYTHING, kind="PrometheusRule"), dashboard()])
    used = set(re.findall(r"\b(?:vllm:|specfleet_(?!deployment_|endpoint_|operator_|action))\w+", queries))
    exported = set(re.findall(r"(?m)^[\w:]+", (ROOT / "tests/fixtures/vllm/draft-busy.prom").read_text()))
    host_tier = {metrics.TIER_USAGE, metrics.SWAPPED_OUT, metrics.SWAPPED_IN}
    capture = {metrics.CAPTURED_TOKENS, metrics.CAPTURE_LOST_TOKENS}  # The recorded pod did not capture.
    assert used - exported - capture == host_tier | {metrics.EVICTED_TOKENS, metrics.COMPACTION_SECONDS}


def test_each_namespace_gets_a_route_to_the_one_operator():
    values = "monitoring.alertmanagerConfig.namespaces={a,b}", "alerts.tokenSecret=mine"
    routes = render(*EVERYTHING, *values, kind="AlertmanagerConfig")
    assert [route["metadata"]["namespace"] for route in routes] == ["a", "b"]
    for route in routes:
        [webhook] = route["spec"]["receivers"][0]["webhookConfigs"]
        assert webhook["url"] == "http://specfleet-operator.specfleet-system.svc:8080/alerts"
        assert webhook["httpConfig"]["authorization"]["credentials"] == {"name": "mine", "key": "token"}


def test_a_release_for_one_namespace_scrapes_and_routes_only_that():
    values = *EVERYTHING, "operator.watchNamespace=team"
    scraped = [monitor["spec"]["namespaceSelector"] for monitor in render(*values, kind="PodMonitor")]
    assert scraped == [{"matchNames": ["team"]}] * 4 + [{"matchNames": ["specfleet-system"]}]
    [route] = render(*values, kind="AlertmanagerConfig")
    assert {"name": "namespace", "matchType": "=", "value": "team"} in route["spec"]["route"]["matchers"]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("alerts.enabled=false", "set alerts.enabled=true"),
        ("alerts.expiry=1m30s", "must be over the 90 s"),
        ("monitoring.alertmanagerConfig.repeatInterval=4h", "would expire between repeats"),
        ("monitoring.rules.alerts.idleGpus.action=scale-up", "action"),
        ("monitoring.rules.window=0s", "window"),
        ("monitoring.podMonitor.interval=0m0s", "interval"),
        ("monitoring.alertmanagerConfig.groupInterval=0s", "groupInterval"),
        ("monitoring.alertmanagerConfig.repeatInterval=0s", "repeatInterval"),
        ("monitoring.rules.runbookUrl=docs/runbook.md", "runbookUrl"),
        ("operator.interval=0.05", "interval"),
        ("operator.interval=3600.5", "interval"),
        ("endpoint.allowedSpilloverHosts={https://llm.eu.example.com}", "allowedSpilloverHosts"),
        ("engine.allowedHostPaths={/my models}", "allowedHostPaths"),
    ],
)
def test_values_that_cannot_work_are_refused(value, cause):
    done = helm_template(*EVERYTHING, value)
    assert done.returncode and cause in done.stderr


@pytest.mark.parametrize("release", ["a.b", "1st", "123", "1." + "r" * 51, "r" * 53])
def test_any_release_has_a_valid_service_which_the_route_names(release):
    [service] = render(*EVERYTHING, kind="Service", release=release)
    [route] = render(*EVERYTHING, kind="AlertmanagerConfig", release=release)
    assert re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", name := service["metadata"]["name"])
    assert route["spec"]["receivers"][0]["webhookConfigs"][0]["url"].startswith(f"http://{name}.")


def test_the_defaults_for_reused_values_are_those_of_the_chart():
    values, defaults = (yaml.safe_load((CHART / f"{name}.yaml").read_text()) for name in ("values", "defaults"))
    del values["operator"]["resources"]
    assert defaults == values


@pytest.mark.parametrize(
    "values",
    [(), (*EVERYTHING, "networkPolicy.enabled=true"), ("crd.install=false", "operator.replicas=0")],
    ids=["none", "all on", "false and zero"],
)
def test_every_missing_value_takes_its_default(tmp_path, values):
    chart = shutil.copytree(CHART, tmp_path / "chart")
    values = (*values, "alerts.tokenSecret=mine")
    resources = yaml.safe_load((CHART / "values.yaml").read_text())["operator"]["resources"]
    (chart / "values.yaml").write_text(yaml.safe_dump({"operator": {"resources": resources}}))
    assert render(*values, chart=chart) == render(*values)


def test_null_still_removes_the_operators_limits():
    [deployment] = render("operator.resources.limits=null", kind="Deployment")
    assert "limits" not in deployment["spec"]["template"]["spec"]["containers"][0]["resources"]


def test_the_api_server_takes_the_objects(cluster):
    """The schemas are our own. They hold the fields that the chart uses, as prometheus-operator 0.93 declares them."""
    endpoint = {"port": str, "interval": str, "followRedirects": bool, "honorLabels": bool}
    monitor = {
        "namespaceSelector": {"any": bool, "matchNames": [str]},
        "selector": {"matchLabels": ..., "matchExpressions": [{"key": str, "operator": str}]},
        "podMetricsEndpoints": [
            endpoint | {"relabelings": [{"action": str, "sourceLabels": [str], "targetLabel": str}]}
        ],
    }
    rule = {"alert": str, "expr": str, "for": str, "labels": ..., "annotations": ...}
    route = {"receiver": str, "groupBy": [str], "matchers": [{"name": str, "matchType": str, "value": str}]}
    route |= dict.fromkeys(("groupWait", "groupInterval", "repeatInterval"), str)
    authorization = {"type": str, "credentials": {"name": str, "key": str}}
    webhook = {"url": str, "sendResolved": bool, "httpConfig": {"authorization": authorization}}
    for version, kind, spec in (
        ("v1", "PodMonitor", monitor),
        ("v1", "PrometheusRule", {"groups": [{"name": str, "rules": [rule]}]}),
        ("v1alpha1", "AlertmanagerConfig", {"route": route, "receivers": [{"name": str, "webhookConfigs": [webhook]}]}),
    ):
        define(cluster, "monitoring.coreos.com", version, kind, f"{kind.lower()}s", {"spec": spec})
    objects = [found for found in render(*EVERYTHING) if found["kind"] in KINDS.values()]
    applied = cluster.kubectl("apply", "--validate=strict", "-f", "-", input="\n".join(map(json.dumps, objects)))
    assert applied.count(" created") == 8
