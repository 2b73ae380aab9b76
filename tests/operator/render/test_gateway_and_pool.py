"""What is rendered for a gateway and for a draft pool."""

import pytest

from specfleet_api.resource import GPU
from specfleet_operator.causes import Stall
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.validation.allowlist import Allowlist
from specfleet_operator.validation.pod_template import check_spec
from tests.support.operator import pod, resource
from tests.support.rendering import rendered


@pytest.mark.parametrize(
    ("wanted", "now", "gateway_ready", "engine_ready", "then"),
    [
        (True, "engine", False, True, "engine"),
        (True, "engine", True, True, "gateway"),
        (True, "gateway", False, True, "gateway"),
        (False, "gateway", True, False, "gateway"),
        (False, "gateway", True, True, "engine"),
    ],
)
def test_the_service_moves_only_to_pods_that_serve(wanted, now, gateway_ready, engine_ready, then):
    live = rendered(gateway={})
    live["Service"]["spec"]["selector"]["app.kubernetes.io/component"] = now
    observed = Observation((pod(ready=engine_ready),), live, gateways=(pod(ready=gateway_ready),))
    made = rendered(observed, gateway={} if wanted else None)
    assert made["Service"]["spec"]["selector"]["app.kubernetes.io/component"] == then
    assert ("gateway/Deployment" in made) == (wanted or then == "gateway")


def test_the_pod_with_a_service_account_takes_nothing_from_its_author_but_pull_secrets():
    overlay = {"imagePullSecrets": [{"name": "pull"}], "containers": [{"env": [{"name": "HTTPS_PROXY", "value": "x"}]}]}
    spec = {"podTemplate": {"spec": overlay}, "hubTokenSecret": "hub", "apiKeySecret": "key", "device": "cuda"}
    tracing = {"endpoint": "http://otel:4317"}
    made = rendered(gateway={}, tracing=tracing, target={"model": "$(SPECFLEET_API_KEY)"}, **spec)
    own = made["gateway/Deployment"]["spec"]["template"]["spec"]
    (container,) = own["containers"]
    names = {variable["name"] for variable in container["env"]}
    assert names >= {"SPECFLEET_API_KEY", "OTEL_EXPORTER_OTLP_ENDPOINT"}
    assert not names & {"HTTPS_PROXY", "HF_TOKEN", "SPECFLEET_CONTROL_TOKEN"} and not container["resources"]
    assert {"--require-api-key", "--model=$$(SPECFLEET_API_KEY)"} <= set(container["args"])
    assert own["imagePullSecrets"] == [{"name": "pull"}]
    assert "http://otel:4317" in str(made["Deployment"]["spec"]["template"])


def test_a_pool_has_its_own_device_and_its_template_is_checked():
    pool = {"replicas": 3, "device": "cuda", "resources": {"limits": {"cpu": 2}}}
    made = rendered(draft={"model": "org/small", "pool": pool})
    (worker,) = made["draft/Deployment"]["spec"]["template"]["spec"]["containers"]
    assert worker["resources"]["limits"] == {"cpu": 2, GPU: 1} and made["draft/Deployment"]["spec"]["replicas"] == 3
    assert made["Deployment"]["spec"] == rendered(draft=None)["Deployment"]["spec"]
    grasping = {"model": "org/small", "pool": {"podTemplate": {"spec": {"hostNetwork": True}}}}
    with pytest.raises(Stall, match=r"draft\.pool\.podTemplate\.spec\.hostNetwork"):
        check_spec(resource(draft=grasping).spec, Allowlist())


def test_a_pool_has_the_targets_length_and_makes_room_when_no_gpu_is_spare():
    spec = {"target": {"model": "org/big", "maxModelLen": 512}, "draft": {"model": "org/small", "pool": {}}}
    old = pod("old", current=False, requests={GPU: "1"})
    for message, unavailable in ((None, 0), (f"0/1 nodes are available: 1 Insufficient {GPU}.", 1)):
        observed = Observation(draft_workers=(old, pod(ready=False, requests={GPU: "1"}, unschedulable=message)))
        made = rendered(observed, **spec)["draft/Deployment"]["spec"]
        assert made["strategy"]["rollingUpdate"]["maxUnavailable"] == unavailable
    assert "--max-model-len=512" in made["template"]["spec"]["containers"][0]["args"]
