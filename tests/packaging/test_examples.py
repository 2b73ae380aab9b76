"""The examples, held to the nodes and load balancers that they are written for."""

import json
import re

import pytest
import yaml
from typer.testing import CliRunner

from specfleet_api.resource import KIND, Gateway, Rollout
from specfleet_api.util.duration import seconds
from specfleet_api.util.quantity import parse_bytes
from specfleet_cli.main import app
from specfleet_gateway.generator import MAX_REQUEST_BYTES
from specfleet_gateway.server.http_server import KEEP_ALIVE_S
from tests.support.endpoint_passes import rendered_endpoint
from tests.support.paths import ROOT
from tests.support.rendering import rendered

EXAMPLES = ROOT / "examples"
DOWNLOAD_GB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": 0.28,
    "HuggingFaceTB/SmolLM2-360M-Instruct": 0.73,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 3.43,
    "meta-llama/Llama-3.2-1B-Instruct": 2.49,
    "meta-llama/Llama-3.1-8B-Instruct": 16.08,
    "meta-llama/Llama-3.1-70B-Instruct": 141.13,
}
"""Two bytes for each parameter, and the tokenizer."""
SPARE_BYTES = 512 << 20
"""For logs and compiled kernels."""
DRAIN_S = seconds(Rollout().drain_timeout)
LONGEST_SILENCE_S = seconds(Gateway().hold_timeout) + DRAIN_S
"""A request may wait for a replica, and a reply that is not streamed is then silent for as long as a drain allows."""


def objects(path):
    return {found.get("kind"): found for found in yaml.safe_load_all((EXAMPLES / path).read_text()) if found}


RESOURCES = {
    str(path.relative_to(EXAMPLES)): objects(path)[KIND]["spec"]
    for path in sorted(EXAMPLES.rglob("*.yaml"))
    if KIND in objects(path)
}


@pytest.mark.parametrize("example", RESOURCES)
def test_each_pod_asks_for_the_disk_that_its_models_take(example):
    spec = RESOURCES[example]
    target = spec["target"]
    draft = spec["draft"]
    pods = [(spec, [target]), (draft["pool"], [draft])] if "pool" in draft else [(spec, [target, draft])]
    if "://" in target["model"]:  # Its size is not known, so it must not go to the pod's own disk.
        assert "claimName" in spec["modelCache"]
        return
    for pod, models in pods:
        needed_bytes = sum(DOWNLOAD_GB[each["model"]] for each in models) * 1e9 + SPARE_BYTES
        assert parse_bytes(pod["resources"]["requests"]["ephemeral-storage"]) >= needed_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("example", "device"), [("gpu.yaml", "--gpu=L4"), ("kind.yaml", "--memory={memory}")])
def test_the_first_examples_need_no_token_and_are_predicted_to_fit(example, device):
    spec = RESOURCES[example]
    assert "hubTokenSecret" not in spec
    flag = device.format(**spec["resources"]["requests"])
    result = CliRunner().invoke(app, ["plan", "-f", str(EXAMPLES / example), flag, "--json"])
    assert result.exit_code == 0, result.output
    assert [prediction["fits"] for prediction in json.loads(result.stdout)["predictions"]] == [True]


def routes(found):
    """The path, Service and port of each rule in an example of examples/expose."""
    if "Ingress" in found:
        paths = [path for rule in found["Ingress"]["spec"]["rules"] for path in rule["http"]["paths"]]
        services = [(path["path"], path["backend"]["service"]) for path in paths]
        return [(path, service["name"], service["port"]["number"]) for path, service in services]
    if "Route" in found:
        spec = found["Route"]["spec"]
        return [(spec["path"], spec["to"]["name"], spec["port"]["targetPort"])]
    return [
        (match["path"]["value"], backend["name"], backend["port"])
        for rule in found["HTTPRoute"]["spec"]["rules"]
        for match in rule["matches"]
        for backend in rule["backendRefs"]
    ]


@pytest.mark.parametrize("example", sorted((EXAMPLES / "expose").iterdir()), ids=lambda path: path.name)
def test_only_the_routes_that_take_a_key_are_exposed(example):
    assert RESOURCES["gpu.yaml"]["apiKeySecret"]
    service = rendered(**RESOURCES["gpu.yaml"])["Service"]
    [http] = (port for port in service["spec"]["ports"] if port["name"] == "http")
    [(path, name, port)] = routes(objects(example))
    assert (path, name) == ("/v1", service["metadata"]["name"])
    assert port in (http["port"], http["name"])


@pytest.mark.parametrize("example", ["ingress-nginx.yaml", "gateway-api.yaml"])
def test_an_endpoints_routes_lead_to_its_service(example):
    service = rendered_endpoint(**objects("endpoint/llm.yaml")["SpeculativeEndpoint"]["spec"])["Service"]
    [port] = service["spec"]["ports"]
    assert routes(objects(f"endpoint/{example}")) == [("/v1", service["metadata"]["name"], port["port"])]
    assert port["appProtocol"] == "http"


def test_an_endpoint_that_ends_tls_gets_its_certificate_and_its_load_balancers_traffic():
    found = objects("endpoint/tls.yaml")
    spec = found["SpeculativeEndpoint"]["spec"]
    own = rendered_endpoint(**spec)["Service"]["spec"]
    public = found["Service"]["spec"]
    assert found["Certificate"]["spec"]["secretName"] == spec["tlsSecret"]
    assert (public["selector"], public["ports"][0]["targetPort"]) == (own["selector"], own["ports"][0]["targetPort"])


def test_a_stopping_pod_of_the_first_example_outlasts_a_cloud_load_balancers_delay():
    pod = rendered(**RESOURCES["gpu.yaml"])["Deployment"]["spec"]["template"]["spec"]
    assert pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] >= 60


def test_gkes_load_balancer_cuts_no_reply():
    found = objects("expose/gke.yaml")
    assert [listener["protocol"] for listener in found["Gateway"]["spec"]["listeners"]] == ["HTTPS"]
    assert not any("timeouts" in rule for rule in found["HTTPRoute"]["spec"]["rules"])  # GKE would refuse the route
    backend = found["GCPBackendPolicy"]["spec"]
    health = found["HealthCheckPolicy"]["spec"]
    assert backend["targetRef"] == health["targetRef"] == {"group": "", "kind": "Service", "name": "chat"}
    assert backend["default"]["timeoutSec"] >= LONGEST_SILENCE_S
    assert DRAIN_S <= backend["default"]["connectionDraining"]["drainingTimeoutSec"] <= 3600  # the most that GKE takes
    check = health["default"]["config"]["httpHealthCheck"]
    assert check == {"portSpecification": "USE_SERVING_PORT", "requestPath": "/health"}  # GKE's CRD needs both


def settings(example, kind, folder="expose"):
    """An object's annotations, without their prefixes."""
    annotations = objects(f"{folder}/{example}")[kind]["metadata"]["annotations"]
    return {name.partition("/")[2]: value for name, value in annotations.items()}


def test_awss_load_balancer_cuts_no_reply_and_reuses_no_closed_connection():
    found = settings("eks.yaml", "Ingress")
    idle_s = int(re.fullmatch(r"idle_timeout\.timeout_seconds=(\d+)", found["load-balancer-attributes"])[1])
    drain_s = int(re.fullmatch(r"deregistration_delay\.timeout_seconds=(\d+)", found["target-group-attributes"])[1])
    assert LONGEST_SILENCE_S <= idle_s < KEEP_ALIVE_S
    assert DRAIN_S <= drain_s <= 3600  # the most that AWS takes
    assert json.loads(found["listen-ports"]) == [{"HTTPS": 443}]
    assert found["healthcheck-path"] == "/health"


@pytest.mark.parametrize("folder", ["expose", "endpoint"])
def test_ingress_nginx_cuts_no_reply_and_refuses_no_body(folder):
    found = settings("ingress-nginx.yaml", "Ingress", folder)
    assert int(found["proxy-read-timeout"]) >= LONGEST_SILENCE_S
    assert found["proxy-buffering"] == "off"
    assert int(found["proxy-body-size"].removesuffix("m")) << 20 >= MAX_REQUEST_BYTES


def test_openshifts_router_cuts_no_reply():
    assert seconds(settings("openshift.yaml", "Route")["timeout"]) >= LONGEST_SILENCE_S


@pytest.mark.parametrize(
    "example", ["expose/gateway-api.yaml", "endpoint/gateway-api.yaml", "inference-pool/chat.yaml"]
)
def test_a_gateway_api_route_has_no_time_limit(example):
    assert [rule["timeouts"] for rule in objects(example)["HTTPRoute"]["spec"]["rules"]] == [{"request": "0s"}]
