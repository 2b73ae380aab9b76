"""Turns the chart's monitoring objects into configuration, as the Prometheus operator does. No I/O.

It knows only the fields that the chart uses.
"""

import re
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

Json = dict[str, Any]
_POD = "__meta_kubernetes_pod"
"""How the labels that Prometheus discovers for a pod begin."""


def rules(manifests: list[Json]) -> Json:
    """Returns Prometheus's rule file."""
    return {
        "groups": [group for manifest in _of_kind("PrometheusRule", manifests) for group in manifest["spec"]["groups"]]
    }


def prometheus(
    manifests: list[Json], *, kubeconfig: Path, pod_range: IPv4Network, rule_file: str, alertmanager_address: str
) -> Json:
    """Returns Prometheus's configuration, with one scrape job for each PodMonitor."""
    jobs = [_scrape_config(monitor, kubeconfig, pod_range) for monitor in _of_kind("PodMonitor", manifests)]
    return {
        "global": {"evaluation_interval": jobs[0]["scrape_interval"]},
        "rule_files": [rule_file],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager_address]}]}]},
        "scrape_configs": jobs,
    }


def alertmanager(manifests: list[Json], url: str, token_file: Path) -> Json:
    """Returns Alertmanager's configuration, in which `url` stands in for the operator's Service.

    One route serves every namespace, as under the Prometheus operator's matcher strategy `None`.
    """
    route = _of_kind("AlertmanagerConfig", manifests)[0]["spec"]["route"]
    webhook = _webhook(manifests)
    to_operator = {_snake_case(key): value for key, value in route.items()}
    to_operator["matchers"] = [f'{m["name"]}{m["matchType"]}"{m["value"]}"' for m in route["matchers"]]
    authorization = {"type": webhook["httpConfig"]["authorization"]["type"], "credentials_file": str(token_file)}
    webhook_config = {
        "url": url,
        "send_resolved": webhook["sendResolved"],
        "http_config": {"authorization": authorization},
    }
    return {
        "route": {"receiver": "nobody", "routes": [to_operator]},
        "receivers": [{"name": "nobody"}, {"name": route["receiver"], "webhook_configs": [webhook_config]}],
    }


def token_source(manifests: list[Json]) -> tuple[str, str]:
    """The Secret and the key that hold the webhook's token."""
    source = _webhook(manifests)["httpConfig"]["authorization"]["credentials"]
    return source["name"], source["key"]


def operator_pods(manifests: list[Json]) -> tuple[str, str]:
    """The namespace and label selector of the Service that the webhook's URL names."""
    name, namespace = _webhook(manifests)["url"].removeprefix("http://").split(".")[:2]
    [service] = (manifest for manifest in _of_kind("Service", manifests) if manifest["metadata"]["name"] == name)
    return namespace, ",".join(f"{key}={value}" for key, value in service["spec"]["selector"].items())


def _scrape_config(monitor: Json, kubeconfig: Path, pod_range: IPv4Network) -> Json:
    """Translates one PodMonitor."""
    spec = monitor["spec"]
    name = "{namespace}/{name}".format(**monitor["metadata"])
    [endpoint] = spec["podMetricsEndpoints"]
    required_labels = {
        f"{_POD}_label_{_label_name(key)}": value for key, value in spec["selector"]["matchLabels"].items()
    }
    for expression in spec["selector"].get("matchExpressions", []):
        required_labels[f"{_POD}_labelpresent_{_label_name(expression['key'])}"] = "true"
    required_labels[f"{_POD}_container_port_name"] = endpoint["port"]
    copied = {"namespace": "__meta_kubernetes_namespace", "pod": f"{_POD}_name", "container": f"{_POD}_container_name"}
    # Anyone who can write a pod's status can give it any address, and only this cluster's own may be dialled.
    network_octets = str(pod_range.network_address).split(".")[: pod_range.prefixlen // 8]
    host_octets = [r"\d+"] * (4 - len(network_octets))
    own_address = r"\.".join(network_octets + host_octets) + r":\d+"
    discovery = {"role": "pod", "kubeconfig_file": str(kubeconfig)}
    return {
        "job_name": name,
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "follow_redirects": endpoint["followRedirects"],
        "kubernetes_sd_configs": [discovery | {"namespaces": {"names": spec["namespaceSelector"].get("matchNames")}}],
        "relabel_configs": [
            {"action": "drop", "source_labels": [f"{_POD}_phase"], "regex": "Failed|Succeeded"},
            *({"action": "keep", "source_labels": [label], "regex": value} for label, value in required_labels.items()),
            *({"source_labels": [source], "target_label": label} for label, source in copied.items()),
            *({_snake_case(key): value for key, value in step.items()} for step in endpoint.get("relabelings", [])),
            {"action": "keep", "source_labels": ["__address__"], "regex": own_address},
        ],
    }


def _of_kind(kind: str, manifests: list[Json]) -> list[Json]:
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def _webhook(manifests: list[Json]) -> Json:
    webhook: Json = _of_kind("AlertmanagerConfig", manifests)[0]["spec"]["receivers"][0]["webhookConfigs"][0]
    return webhook


def _snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def _label_name(name: str) -> str:
    return re.sub(r"\W", "_", name)
