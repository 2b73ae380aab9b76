"""The rules for a change of draft and for zero replicas, and what is rendered for a gateway and a pool."""

from dataclasses import replace

import pytest

from specfleet_api.resource import GPU
from specfleet_api.settings import DraftChoice
from specfleet_operator.kube.names import child_key
from specfleet_operator.observe.snapshot import Attempt, Cause, GatewayStats, Observation, Reading, ReplicaLoad, Stall
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.draft_swap import verdict
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.children import pod_settings, render
from specfleet_operator.render.images import Images
from specfleet_operator.validation.allowlist import Allowed
from specfleet_operator.validation.pod_template import check_spec
from tests.support.operator import IDLE, Fleet, pod, resource

OLD, NEW = DraftChoice("org/small"), DraftChoice("org/better")


def running(name, draft=OLD, attempt=None, error=""):
    return pod(name, reading=Reading(IDLE, draft=draft, attempt=attempt and Attempt(attempt, error)))


def rendered(seen=None, state=None, **spec):
    chat, seen = resource(**spec), seen or Observation()
    made = render(chat, decide(chat.spec, seen, state or PolicyState(), 0), "image", "t" * 16, seen)
    return {child_key(child): child for child in made}


def changing():
    fleet = Fleet()
    fleet.edit(draft={"model": NEW.model})
    return fleet


def test_one_replica_tries_a_draft_before_the_others_and_new_pods_get_it():
    fleet, before = changing(), rendered()
    for pods, told, starts_with in (
        ([], "", OLD),
        ([running("a"), running("b"), running("c")], "a", OLD),
        ([running("a", attempt=NEW), running("b"), running("c")], "", OLD),
        ([running("a", attempt=NEW, error="broken"), running("b"), running("c")], "", OLD),
        ([running("b"), running("c")], "b", OLD),
        ([running("a"), running("b", NEW), running("c")], "a", NEW),
        ([running("a", attempt=NEW), running("b", NEW), running("c")], "", NEW),
        ([running("a", NEW), running("b", NEW), running("c")], "c", NEW),
    ):
        fleet.run(2, *pods)
        assert fleet.decision.swaps == dict.fromkeys(told, NEW)
        made = rendered(Observation(tuple(pods)), fleet.state, **fleet.fields)
        assert f"--draft={starts_with.model}" in made["ConfigMap"]["data"].values()
        assert made["Deployment"]["spec"]["template"] == before["Deployment"]["spec"]["template"]


@pytest.mark.parametrize("others", [[running("b"), running("c")], []], ids=["three replicas", "one"])
def test_a_draft_that_kills_an_engine_goes_no_further(others):
    fleet = changing()
    fleet.run(1, running("a"), *others)
    killed = pod("a", ready=False, reading=Reading(), failure=Cause("OutOfMemory", "killed"))
    for canary in (killed, replace(killed, restarts=1), replace(running("a"), restarts=1)):
        fleet.run(2, canary, *others)
        fleet.state = PolicyState.model_validate(fleet.state.to_manifest())
        assert not fleet.decision.swaps and fleet.state.swap.serving.choice == OLD
    loaded, cause = verdict(resource(**fleet.fields).spec, Observation((canary, *others)), fleet.state.swap)
    assert (loaded, cause.reason) == (False, "DraftRefused") and "pod a has restarted" in cause.message
    fleet.run(1, running("d"))
    assert fleet.decision.swaps == {"d": NEW}


def test_going_back_calls_the_attempt_off():
    fleet = Fleet()
    fleet.run(1, running("a", attempt=NEW), running("b"))
    assert fleet.decision.swaps == {"a": OLD}


@pytest.mark.parametrize(
    "unable", [pod(), pod(ready=False, failure=Cause("EngineCannotStart", "no such draft"))], ids=["old image", "down"]
)
def test_pods_that_cannot_swap_are_replaced(unable):
    fleet = changing()
    assert "SwapDraft" in fleet.run(1, unable)
    before, after = rendered(), rendered(state=fleet.state, **fleet.fields)
    assert "--draft=org/better" in after["ConfigMap"]["data"].values()
    assert after["Deployment"]["spec"]["template"] != before["Deployment"]["spec"]["template"]


def test_a_new_target_gets_its_draft_at_once_and_old_pods_keep_theirs():
    def starts_with(made, now):
        (container,) = made["Deployment"]["spec"]["template"]["spec"]["containers"]
        (variable,) = (each for each in container["env"] if each["name"] == "SPECFLEET_DRAFT_FLAG")
        return now["ConfigMap"]["data"][variable["valueFrom"]["configMapKeyRef"]["key"]]

    fleet, first = changing(), rendered()
    fleet.edit(target={"model": "org/other"})
    fleet.run(1, replace(running("a"), current=False))
    second = rendered(state=fleet.state, **fleet.fields)
    for now in (second, rendered(state=fleet.state, **fleet.fields | {"draft": None})):
        assert [starts_with(made, now) for made in (first, second)] == ["--draft=org/small", "--draft=org/better"]


def test_the_last_replica_goes_only_when_the_gateways_have_been_idle_and_a_held_request_wakes_it():
    spec = resource(gateway={}, autoscaling={"minReplicas": 0, "scaleDownDelay": "30s"}).spec
    state, now = PolicyState(), 1_000_000

    def replicas(passes, callers, *pods):
        nonlocal state, now
        for _ in range(passes):
            now += 5
            state = decide(spec, Observation(pods, callers=callers), state, now).state
        return state.scale.replicas

    quiet = GatewayStats(idle=True)
    assert replicas(20, GatewayStats(), pod()) == 1
    assert replicas(20, quiet, pod(load=ReplicaLoad(0, 1, 0))) == 1
    assert replicas(5, quiet, pod()) == replicas(1, GatewayStats(), pod()) == replicas(5, quiet, pod()) == 1
    assert replicas(3, quiet, pod()) == replicas(20, GatewayStats()) == 0
    assert replicas(1, GatewayStats(held=3)) == replicas(20, quiet, pod(ready=False)) == 1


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
    seen = Observation((pod(ready=engine_ready),), live, gateways=(pod(ready=gateway_ready),))
    made = rendered(seen, gateway={} if wanted else None)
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
        check_spec(resource(draft=grasping).spec, Allowed())


def test_a_pool_has_the_targets_length_and_makes_room_when_no_gpu_is_spare():
    spec = {"target": {"model": "org/big", "maxModelLen": 512}, "draft": {"model": "org/small", "pool": {}}}
    old = pod("old", current=False, requests={GPU: "1"})
    for message, unavailable in ((None, 0), (f"0/1 nodes are available: 1 Insufficient {GPU}.", 1)):
        seen = Observation(draft_workers=(old, pod(ready=False, requests={GPU: "1"}, unschedulable=message)))
        made = rendered(seen, **spec)["draft/Deployment"]["spec"]
        assert made["strategy"]["rollingUpdate"]["maxUnavailable"] == unavailable
    assert "--max-model-len=512" in made["template"]["spec"]["containers"][0]["args"]


def test_a_first_gateway_moves_the_engines_to_the_operators_image():
    status = {"image": "image", "state": PolicyState(pod_settings=pod_settings(resource().spec)).to_manifest()}
    chat, images = resource(status, gateway={}), Images("newer")
    assert images.choose(chat, Observation(children=rendered())) == "newer"
    assert images.choose(chat, Observation(children=rendered(gateway={}))) == "image"
