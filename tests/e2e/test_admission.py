"""What the API server takes and refuses, before the operator sees anything."""

import json

import pytest
import yaml

from specfleet_api.resource import Spec
from specfleet_api.vllm_rules import refusals
from specfleet_cli.plan.errors import PlanError
from specfleet_cli.plan.fields import checked_spec
from tests.support.deployment import SYSTEM, eventually, manifest
from tests.support.paths import ROOT
from tests.support.vllm_specs import ACCEPTED, ALLOWED_FLAGS, REFUSED, REFUSED_FLAGS, VLLM

pytestmark = pytest.mark.slow

MINIMAL = {"target": {"model": "org/model"}}
KV = {
    "dtype": "fp8",
    "fullPrecisionLayers": [0, -1],
    "hostOffload": {"size": "8Gi"},
    "eviction": {"policy": "SnapKV", "budget": 4096},
}
TRY = ("apply", "--dry-run=server", "-o", "json", "-f")
MERGE_PATCH = {"Content-Type": "application/merge-patch+json"}
TOO_MUCH_KV = {"device": "cpu", "kvCache": {"size": "4Gi"}, "resources": {"limits": {"memory": "1Gi"}}}


def dry_run(cluster, spec):
    """Asks the API server directly, which is far cheaper than starting kubectl for each spec."""
    path = "/apis/specfleet.dev/v1alpha1/namespaces/default/speculativedeployments"
    body = json.loads(manifest("chat", MINIMAL | spec))
    return cluster.api.post(path, json=body, params={"dryRun": "All", "fieldValidation": "Strict"})


def limits(**amounts):
    return {"resources": {"limits": amounts}}


def learning(**fields):
    return {"draft": {"model": "d", "learning": {"store": {"claimName": "drafts"}} | fields}}


def adapters(*listed):
    return {"target": {"model": "org/model", "adapters": list(listed)}}


def pool(**fields):
    return {"draft": {"model": "org/small", "pool": fields}}


def without_rules(schema):
    return {key: value for key, value in schema.items() if key != "x-kubernetes-validations"}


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
        ({"resources": {"limits": {"memory": "8GB"}}}, "limits[memory]: Invalid value"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "leave out nvidia.com/gpu"),
        ({"resources": {"requests": {"devices.example.com/kvm": 1}}}, "only cpu, memory"),
        ({"kvCache": {"size": "2GB"}}, "write a size above zero, such as 512Mi, 2Gi or 2G"),
        ({"kvCache": {"hostOffload": {"size": "2gi"}}}, "write a size above zero"),
        (pool(kvSize="2GB"), "write a size above zero"),
        ({"rollout": {"drainTimeout": "1.5h"}}, "such as 45s, 5m or 1h30m"),
        ({"slo": {"timeToFirstToken": "150"}}, "such as 150ms"),
        ({"hubTokenSecret": "Hub_Token"}, "lower-case letters"),
        ({"tracing": {"endpoint": "otel:4317"}}, "such as http://otel.monitoring:4317"),
        (limits(cpu="two"), "write a quantity such as 2, 500m or 8Gi"),
        (limits(memory="-1Gi"), "write a quantity"),
        (limits(memory="1e999"), "write a quantity"),
        (limits(memory="512m"), "limits.memory is under 1Mi; write a size such as 512Mi"),
        (limits(memory=8), "limits.memory is under 1Mi"),
        (limits(cpu="500M"), "500m for half of one"),
        ({"resources": {"requests": {"ephemeral-storage": "500m"}}}, "requests.ephemeral-storage is under 1Mi"),
        ({"gateway": limits(memory="512m")}, "limits.memory is under 1Mi"),
        (pool(**limits(memory="512m")), "limits.memory is under 1Mi"),
        ({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": "1500m"}}}, "requests.cpu is above limits.cpu"),
        (TOO_MUCH_KV, "raise the limit or lower those sizes"),
        (TOO_MUCH_KV | limits(memory="6Gi") | {"target": {"model": "a", "tensorParallel": 2}}, "for each process"),
        (limits(memory=2**30) | {"kvCache": {"hostOffload": {"size": "2G"}}}, "above kvCache.hostOffload.size"),
        (pool(device="cpu", kvSize="4Gi", **limits(memory="1Gi")), "must be above draft.pool.kvSize"),
        ({"target": {"model": "a", "tensorParallel": 3, "nodes": 2}}, "must be a multiple of nodes"),
        (adapters({"name": "a b", "model": "x"}), "write a name of up to 128 letters"),
        (adapters({"name": "a", "model": "x\ny"}), "spec.target.adapters[0].model"),
        (adapters({"name": "a", "model": "x"}, {"name": "a", "model": "y"}), "Duplicate value"),
        (adapters({"name": "org/model", "model": "x"}), "give the adapter another name"),
        (adapters({"name": "a", "model": "x", "rank": 8}), 'unknown field "spec.target.adapters[0].rank"'),
        (adapters(*({"name": f"a{number}", "model": "x"} for number in range(65))), "must have at most 64 items"),
        ({"target": {"model": "a", "maxAdapterRank": 8}}, "maxAdapterRank needs adapters"),
        (learning(store={}), "exactly one of claimName and url"),
        (learning(store={"url": "https://bucket/drafts"}), "write s3://BUCKET/PREFIX"),
        (learning(store={"url": "s3://bucket/../other"}), "write s3://BUCKET/PREFIX"),
        (learning(retention="7d"), "such as 30m or 168h"),
        (learning(retention="0h"), "a duration above zero"),
        (learning(sampleRatio=10), "spec.draft.learning.sampleRatio"),
        (learning(roundTokens=10), "spec.draft.learning.roundTokens"),
        (learning(**limits(memory="512m")), "limits.memory is under 1Mi"),
        ({"draft": learning()["draft"] | {"pool": {}}}, "remove pool or learning"),
        ({"target": {"model": "gs://bucket/model"}}, "no other scheme works"),
        ({"target": {"model": "S3://bucket/model"}}, "no other scheme works"),
        ({"target": {"model": "oci://user:password@registry/model"}}, "must be s3://BUCKET/PREFIX"),
        ({"target": {"model": "oci://registry/model@sha256:abc"}}, "must be s3://BUCKET/PREFIX"),
        ({"draft": {"model": "https://example.com/model"}}, "no other scheme works"),
        (adapters({"name": "a", "model": "hf://org/a"}), "no other scheme works"),
        ({"target": {"model": "s3://bucket/model", "revision": "v2"}}, "has no revision"),
        ({"draft": {"model": "oci://registry/model:v1", "revision": "v2"}}, "has no revision"),
        (adapters({"name": "a", "model": "s3://bucket/a", "revision": "v2"}), "has no revision"),
        ({"target": {"model": "m", "servedName": "--trust-remote-code"}}, "starting with a letter or a digit"),
        (
            {"target": {"model": "m", "servedName": "a", "adapters": [{"name": "a", "model": "x"}]}},
            "give the adapter another name",
        ),
        ({"runtime": "vllm"}, 'supported values: "Specfleet", "vLLM"'),
        ({"serviceAccountName": "admin"}, 'unknown field "spec.serviceAccountName"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_spec_is_refused_with_the_cause(cluster, spec, complaint):
    reply = dry_run(cluster, spec)
    answer = reply.json()["message"]
    assert reply.is_client_error and complaint in answer
    assert not any(noise in answer for noise in ("should match", "[0-9]", "evaluating rule"))
    with pytest.raises(PlanError):  # `plan` has its own copy of the rules
        checked_spec(MINIMAL | spec)


@pytest.mark.parametrize(
    "spec",
    [
        TOO_MUCH_KV | {"device": "cuda"},
        TOO_MUCH_KV | limits(memory="5G"),
        TOO_MUCH_KV | limits(memory=0),
        pool(kvSize="4Gi", **limits(memory="1Gi")),
        {"resources": {"requests": {"cpu": "0.3", "memory": "1024Mi"}, "limits": {"cpu": "300m", "memory": "1Gi"}}},
        {"resources": {"requests": {"ephemeral-storage": 0}}},
    ],
)
def test_sizes_that_fit_are_accepted(cluster, spec):
    reply = dry_run(cluster, spec)
    assert reply.is_success, reply.text
    checked_spec(MINIMAL | spec)


@pytest.mark.parametrize(("spec", "remedy"), REFUSED, ids=lambda value: value if isinstance(value, str) else "")
def test_what_a_runtime_cannot_honour_is_refused_in_the_operators_words(cluster, spec, remedy):
    [message] = refusals(Spec.model_validate(MINIMAL | spec))
    reply = dry_run(cluster, spec)
    assert remedy in message
    assert [cause["message"].endswith(message) for cause in reply.json()["details"]["causes"]] == [True]


@pytest.mark.parametrize("spec", ACCEPTED.values(), ids=ACCEPTED)
def test_what_vllm_honours_is_accepted(cluster, spec):
    reply = dry_run(cluster, spec)
    assert reply.is_success, reply.text


def test_each_flag_that_could_grant_something_is_refused_and_no_other(cluster):
    flags = [*ALLOWED_FLAGS, *REFUSED_FLAGS]
    refused = []
    for start in range(0, len(flags), 32):
        args = flags[start : start + 32]
        causes = dry_run(cluster, VLLM | {"vllm": {"args": args}}).json().get("details", {}).get("causes", [])
        assert all("is not a flag that vllm.args allows" in cause["message"] for cause in causes)
        fields = {cause["field"] for cause in causes}
        refused += [flag for index, flag in enumerate(args) if f"spec.vllm.args[{index}]" in fields]
    assert refused == list(REFUSED_FLAGS)


def test_the_longest_flags_are_within_the_cost_limit_of_the_rules(cluster):
    flag = "--hf-overrides={".ljust(1023) + "}"
    reply = dry_run(cluster, VLLM | {"vllm": {"args": [flag] * 32}})
    assert reply.is_success, reply.text


def test_a_stored_resource_that_breaks_a_newer_rule_can_still_be_scaled_and_reported_on(cluster):
    """A copy of the CRD in another group stands in, so that other tests keep their rules."""
    crd = yaml.safe_load(
        next(ROOT.glob("crds/speculativedeployments.*")).read_text().replace("specfleet.dev", "stored.test")
    )
    crd["spec"]["names"] = {"kind": "Stored", "plural": "storeds"}
    crd["metadata"] = {"name": "storeds.stored.test"}
    earlier = json.loads(json.dumps(crd), object_hook=without_rules)
    objects = "/apis/stored.test/v1alpha1/namespaces/default/storeds"
    spec = MINIMAL | TOO_MUCH_KV | {"gateway": {"resources": {"requests": {"cpu": 2}, "limits": {"cpu": 1}}}}
    spec |= pool(kvSize="4Gi", resources={"requests": {"memory": "512m"}, "limits": {"memory": "1Gi"}})
    spec["draft"] |= {"model": "gs://bucket/draft", "revision": "v2"}
    spec["target"] = spec["target"] | {"adapters": [{"name": "sql", "model": "hf://org/sql"}]}
    body = {"apiVersion": "stored.test/v1alpha1", "kind": "Stored", "metadata": {"name": "old"}, "spec": spec}

    def patch(path, **fields):
        return cluster.api.patch(f"{objects}/old{path}", json=fields, headers=MERGE_PATCH)

    cluster.kubectl("create", "-f", "-", input=json.dumps(earlier))
    try:
        eventually(lambda: cluster.api.post(objects, json=body).is_success)
        cluster.kubectl(
            "patch", "crd/storeds.stored.test", "--type=merge", "--patch-file=/dev/stdin", input=json.dumps(crd)
        )
        anew = body | {"metadata": {"name": "new"}}
        eventually(lambda: cluster.api.post(objects, json=anew, params={"dryRun": "All"}).status_code == 422)
        for reply in (
            patch("/status", status={"observedGeneration": 1}),
            patch("/scale", spec={"replicas": 3}),
            patch("", spec={"speculation": {"k": 2}, "target": {"model": "org/other"}, "gateway": {"replicas": 3}}),
        ):
            assert reply.is_success, reply.text
        assert "lower those sizes" in patch("", spec={"kvCache": {"size": "8Gi"}}).text
        assert patch("", spec=limits(memory="16Gi")).is_success
    finally:
        cluster.kubectl("delete", "crd/storeds.stored.test")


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
        "delete configmaps",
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
