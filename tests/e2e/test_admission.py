"""What the API server takes and refuses, before the operator sees anything."""

import json

import pytest

from specfleet_api.resource import Spec
from tests.support.deployment import SYSTEM, manifest
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

MINIMAL = {"target": {"model": "org/model"}}
KV = {
    "dtype": "fp8",
    "fullPrecisionLayers": [0, -1],
    "hostOffload": {"size": "8Gi"},
    "eviction": {"policy": "SnapKV", "budget": 4096},
}
TRY = ("apply", "--dry-run=server", "-o", "json", "-f")


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_every_example_is_accepted(cluster, example):
    assert json.loads(cluster.kubectl(*TRY, example))["spec"]["target"]["model"]


@pytest.mark.parametrize(
    "spec",
    [MINIMAL, MINIMAL | {"draft": {"model": "d"}, "autoscaling": {}, "speculation": {}}, MINIMAL | {"kvCache": KV}],
)
def test_the_server_fills_in_the_defaults_of_the_models(cluster, spec):
    stored = json.loads(cluster.kubectl(*TRY, "-", input=manifest("chat", spec)))
    assert stored["spec"] == Spec.model_validate(spec).to_manifest()


@pytest.mark.parametrize(
    ("spec", "complaint"),
    [
        ({"target": {}}, "spec.target.model: Required"),
        ({"target": {"model": ""}}, "spec.target.model"),
        ({"target": {"model": "a\nb"}}, "spec.target.model"),
        ({"device": "tpu"}, "spec.device"),
        ({"speculation": {"k": 17}}, "k must not be above maxK"),
        ({"speculation": {"k": 33, "maxK": 33}}, "spec.speculation.maxK"),
        ({"speculation": {"fallbackBelow": 25}}, "spec.speculation.fallbackBelow"),
        ({"speculation": {"mode": False}}, "spec.speculation.mode"),
        ({"kvCache": {"size": "lots"}}, "spec.kvCache.size"),
        ({"kvCache": {"size": "0Gi"}}, "spec.kvCache.size"),
        ({"kvCache": {"fullPrecisionLayers": [0]}}, "needs a quantised dtype"),
        ({"kvCache": {"hostOffload": {"dtype": "fp8"}}}, "spec.kvCache.hostOffload.size: Required"),
        ({"kvCache": {"eviction": {"policy": "H2O"}}}, "either budget or ratio"),
        ({"kvCache": {"eviction": {"policy": "H2O", "budget": 64, "ratio": 0.5}}}, "either budget or ratio"),
        ({"kvCache": {"eviction": {"policy": "H2O", "budget": 8}}}, "spec.kvCache.eviction.budget"),
        ({"autoscaling": {"minReplicas": 0}}, "minReplicas 0 needs spec.gateway"),
        ({"autoscaling": {"minReplicas": -1}, "gateway": {}}, "spec.autoscaling.minReplicas"),
        ({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}, "minReplicas must not be above maxReplicas"),
        ({"autoscaling": {"kvUsageTarget": 0}}, "spec.autoscaling.kvUsageTarget"),
        ({"autoscaling": {"scaleDownDelay": "5 minutes"}}, "spec.autoscaling.scaleDownDelay"),
        ({"rollout": {"maxSurge": 0}}, "must not both be 0"),
        ({"resources": {"limits": {"memory": "8GB"}}}, "spec.resources.limits.memory"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "leave out nvidia.com/gpu"),
        ({"resources": {"requests": {"devices.example.com/kvm": 1}}}, "only cpu, memory"),
        ({"serviceAccountName": "admin"}, 'unknown field "spec.serviceAccountName"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_spec_is_refused_with_the_cause(cluster, spec, complaint):
    answer = cluster.kubectl(*TRY, "-", input=manifest("chat", MINIMAL | spec), check=False)
    assert complaint in answer
    assert not answer.startswith("{")


@pytest.mark.parametrize("name", ["a" * 64, "a" * 253, "llama-3.1", "7b"], ids=lambda name: f"{name[:9]}-{len(name)}")
def test_a_name_that_no_service_can_have_is_refused(cluster, name):
    assert "at most 63" in cluster.kubectl(*TRY, "-", input=manifest(name, MINIMAL), check=False)


@pytest.mark.parametrize(
    "request_",
    [
        "list secrets",
        "create pods",
        "delete pods",
        "delete services",
        "delete statefulsets",
        "escalate roles",
        "bind roles",
        "create clusterrolebindings",
        "patch specdep",
        "patch leases",
    ],
)
def test_the_operator_has_no_more_rights_than_it_needs(cluster, request_):
    account = f"--as=system:serviceaccount:{SYSTEM}:specfleet-operator"
    assert cluster.kubectl("auth", "can-i", *request_.split(), account, check=False).startswith("no")
