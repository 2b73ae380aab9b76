"""Renders the chart's monitoring objects, and queries the Prometheus of a test cluster."""

import json
import math
import re
import shutil
import subprocess
from functools import cache

import httpx
import yaml

from specfleet_cli.cluster.debian import unpack
from specfleet_cli.cluster.tools import cached, fetch_tools
from tests.support.paths import ROOT

CHART = ROOT / "charts" / "specfleet"
EVERYTHING = tuple(f"monitoring.{p}.enabled=true" for p in ("podMonitor", "rules", "alertmanagerConfig", "dashboard"))
"""The chart values that switch on every monitoring object."""
SHORT_TIMERS = [
    "operator.interval=1",
    "monitoring.podMonitor.interval=1s",
    "monitoring.rules.window=15s",
    "monitoring.rules.alerts.slowFirstToken.for=2s",
    "monitoring.rules.alerts.lowAcceptance.for=2s",
    "monitoring.alertmanagerConfig.groupWait=1s",
    "monitoring.alertmanagerConfig.groupInterval=2s",
]
_HTTP = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})


@cache
def helm_template(*values, release="specfleet", chart=CHART):
    command = [fetch_tools(print) / "helm", "template", release, chart, "--namespace=specfleet-system"]
    command += ["--kubeconfig=/dev/null", *(f"--set={value}" for value in values)]
    return subprocess.run(command, capture_output=True, text=True)


def render(*values, kind=None, **options):
    done = helm_template(*values, **options)
    assert done.returncode == 0, done.stderr
    return [found for found in yaml.load_all(done.stdout, yaml.CSafeLoader) if found and kind in (None, found["kind"])]


def promtool():
    """The path of promtool. Newer releases of Debian give it a package of its own."""
    return shutil.which("promtool") or (
        cached("promtool", 1, lambda prefix: unpack(["promtool", "prometheus"], prefix, print)) / "usr/bin/promtool"
    )


def prometheus_api(cluster, path, **params):
    url = f"{cluster.local.monitoring.urls()['prometheus']}/api/v1/{path}"
    reply = _HTTP.get(url, params=params)
    assert reply.is_success, (params, reply.text)
    return reply.json()["data"]


def query(cluster, expression):
    return prometheus_api(cluster, "query", query=expression)["result"]


@cache
def dashboard():
    [config_map] = render(*EVERYTHING, kind="ConfigMap")
    return json.loads(config_map["data"]["specfleet.json"])


def firing(status):
    return {(alert["name"], alert["action"]) for alert in status.get("alerts", []) if not alert.get("resolved")}


def empty_queries(cluster, namespace, *, of_tenants=False):
    """The dashboard's queries that show nothing: those about tenants, or all others. Each must at least run."""

    def filled(text):
        variables = {"$namespace": namespace, "$speculativedeployment": "chat", "$__rate_interval": "5m"}
        return re.sub(r"\$[a-z_]+", lambda name: variables[name[0]], text)

    board = dashboard()
    empty = []
    for variable in board["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values = prometheus_api(cluster, f"label/{label}/values", **{"match[]": filled(selector)})
        if filled(f"${variable['name']}") not in values:
            empty.append(variable["query"])
    for panel in board["panels"]:
        for target in panel.get("targets", []):
            found = query(cluster, filled(target["expr"]))
            legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
            if not any(math.isfinite(float(s["value"][1])) and legend <= s["metric"].keys() for s in found):
                empty.append(target["expr"])
    empty = [expr for expr in empty if ("specfleet_endpoint_" in expr) == of_tenants]
    # These need a GPU, a price or a draft that learns, so test_rules.py gives them their series.
    return [expr for expr in empty if not re.search("DCGM_|specfleet_deployment_draft_|_money|specfleet_capture", expr)]


def define(cluster, group, version, kind, plural, fields):
    """Makes the API server serve a kind with these fields. A dict is an object, a list an array, `...` a string map."""

    def schema(shape):
        if isinstance(shape, dict):
            return {"type": "object", "properties": {name: schema(inner) for name, inner in shape.items()}}
        if isinstance(shape, list):
            return {"type": "array", "items": schema(shape[0])}
        if shape is ...:
            return {"type": "object", "additionalProperties": {"type": "string"}}
        return {"type": {str: "string", int: "integer", bool: "boolean"}[shape]}

    served = {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema(fields)}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served],
        },
    }
    cluster.kubectl("apply", "-f", "-", input=json.dumps(definition))
    cluster.kubectl("wait", f"crd/{plural}.{group}", "--for=condition=Established")
