"""Today's operator carries on from what release 0.2.0 stored. If one of these fails, an upgrade disturbs a fleet."""

import copy
import json

import pytest

from specfleet_api.policy import Policy
from specfleet_api.resource import SpeculativeDeployment
from specfleet_api.status import Status
from specfleet_operator.causes import Cause
from specfleet_operator.kube.manifests import annotation, digest
from specfleet_operator.kube.names import LAYOUT_ANNOTATION, child_key
from specfleet_operator.observe.snapshot import Observation, WorkerGroup
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.policy.state_fields import StateModel
from specfleet_operator.render.children import render
from specfleet_operator.render.images import ImagePolicy
from specfleet_operator.render.layout import LAYOUT
from specfleet_operator.render.merge import merge
from specfleet_operator.render.worker_groups import stateful_set
from specfleet_operator.status.build import Outcome, build_status
from tests.support.operator import pod
from tests.support.release import IMAGE, STORED, TOKEN

each_resource = pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
REFUSED = {"type": "ReplicaFailure", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}


def next_pass(stored, **seen):
    """The children and the status from one pass of an operator that has a newer default image."""
    deployment = SpeculativeDeployment.model_validate(stored["resource"])
    children = {child_key(child): child for child in stored["children"]}
    observed = Observation(children=children, alerts=tuple(deployment.status.alerts or ()), **seen)
    now = stored["nextPass"]["time"]
    decision = decide(deployment.spec, observed, PolicyState.load(deployment.status), now)
    image = ImagePolicy("specfleet-engine:next").choose(deployment, observed)
    status = build_status(deployment, observed, decision, Outcome(image), now=now)
    return render(deployment, decision, image, TOKEN, observed=observed, now=now), status


def templates(children):
    return {child_key(child): child["spec"]["template"] for child in children if child["kind"] == "Deployment"}


def replaced(stored, children):
    """The Deployments whose pods these children would replace. A digest tells 1 from 1.0 and from true."""
    before = templates(stored["children"])
    return {key for key, template in templates(children).items() if digest(template) != digest(before[key])}


def with_spec(stored, **fields):
    return merge(stored, {"resource": {"spec": fields}})


@each_resource
def test_no_pod_is_replaced_in_the_first_pass_or_in_the_next(stored):
    children, status = next_pass(stored)
    assert not replaced(stored, children)
    assert status.image == IMAGE
    assert next_pass(stored | {"children": children})[0] == children


@pytest.mark.parametrize(("latency", "objective_s"), [("20ms", 0.02), ("1.5s", 1.5), (None, 0)])
def test_the_time_per_output_token_reaches_a_starting_pod_and_replaces_none(latency, objective_s):
    stored = with_spec(STORED["tuned"], slo={"timePerOutputToken": latency})
    children, _ = next_pass(stored)
    (config,) = (child["data"] for child in children if child["kind"] == "ConfigMap")
    assert Policy.from_json(config["policy"]).time_per_output_token_s == objective_s
    assert not replaced(stored, children)


@each_resource
def test_the_other_children_and_the_replicas_stay_as_they_were(stored):
    made = {child_key(child): child for child in next_pass(stored)[0]}
    for child in stored["children"]:
        now = made[child_key(child)]
        if child["kind"] == "Deployment":
            assert all(now["spec"][field] == child["spec"][field] for field in ("replicas", "selector"))
        elif child["kind"] == "ConfigMap":
            data = child["data"] | {"policy": now["data"]["policy"]}
            assert data.items() <= now["data"].items()
            assert json.loads(child["data"]["policy"]).items() <= json.loads(data["policy"]).items()
        elif child["kind"] == "Secret":  # It now also records the spec in force.
            del now["metadata"]["annotations"]
            assert now == child
        elif child["kind"] == "Role":  # A gateway may now also read the canary's Deployment.
            now["rules"][-1]["resourceNames"].remove(f"{stored['resource']['metadata']['name']}-canary")
            assert now == child
        else:
            assert now == child


@pytest.mark.parametrize("adopted", [False, True], ids=["while the operator was away", "later"])
@pytest.mark.parametrize(
    ("name", "change", "rolls"),
    [
        ("plain", {"replicas": 5, "gateway": {"replicas": 7}}, set()),
        ("plain", {"gateway": {"maxHeld": 7}}, {"gateway/Deployment"}),
        ("plain", {"gateway": {"resources": {"requests": {"cpu": "250m"}}}}, {"gateway/Deployment"}),
        ("plain", {"gateway": {"podTemplate": {"metadata": {"labels": {"team": "a"}}}}}, {"gateway/Deployment"}),
        ("plain", {"rollout": {"drainTimeout": "30m"}}, {"Deployment", "gateway/Deployment"}),
        ("pool", {"draft": {"pool": {"replicas": 9}}}, set()),
        ("pool", {"draft": {"model": "org/other"}}, {"draft/Deployment"}),
        ("pool", {"draft": {"pool": {"podTemplate": {"spec": {"nodeSelector": {"a": "b"}}}}}}, {"draft/Deployment"}),
    ],
)
def test_only_the_pods_that_a_change_concerns_take_the_new_layout(name, change, rolls, adopted):
    stored = STORED[name] | ({"children": next_pass(STORED[name])[0]} if adopted else {})
    children, _ = next_pass(with_spec(stored, **change))
    assert replaced(stored, children) == rolls
    layouts = {key: annotation(template, LAYOUT_ANNOTATION) for key, template in templates(children).items()}
    assert {key for key, layout in layouts.items() if layout == LAYOUT} == rolls


def test_a_mistyped_target_leaves_a_serving_gateway_on_its_template_and_image():
    stored = with_spec(STORED["plain"], target={"model": "org/typo"})
    children, status = next_pass(stored, pods=(pod(current=False),), gateways=(pod(),))
    assert (replaced(stored, children), status.image) == ({"Deployment"}, "specfleet-engine:next")


def test_at_zero_replicas_a_gateway_of_the_release_is_replaced_since_it_would_refuse_the_new_target():
    stored = copy.deepcopy(with_spec(STORED["plain"], target={"model": "org/newer"}))
    stored["children"][-1]["spec"]["replicas"] = 0
    assert replaced(stored, next_pass(stored, gateways=(pod(),))[0]) == {"Deployment", "gateway/Deployment"}


def test_an_edit_of_a_kept_template_is_not_kept():
    children = copy.deepcopy(next_pass(STORED["plain"])[0])
    templates(children)["Deployment"]["spec"]["containers"][0]["env"].append({"name": "EXTRA", "value": "1"})
    assert "EXTRA" not in str(next_pass(STORED["plain"] | {"children": children})[0])


@pytest.mark.parametrize(("pods", "rolls"), [(0, {"Deployment"}), (1, set())])
def test_a_template_whose_every_pod_is_refused_is_not_kept(pods, rolls):
    stored = copy.deepcopy(STORED["plain"])
    stored["children"][-1]["status"] = {"replicas": pods, "conditions": [REFUSED]}
    assert replaced(stored, next_pass(stored)[0]) == rolls


@pytest.mark.parametrize("trouble", [{"unschedulable": "untolerated taint"}, {"failure": Cause("ImagePullFailed", "")}])
def test_a_gateway_that_has_no_node_or_no_image_is_not_kept(trouble):
    pending = pod(ready=False, **trouble)
    assert replaced(STORED["plain"], next_pass(STORED["plain"], gateways=(pending,))[0]) == {"gateway/Deployment"}


def test_the_workers_of_a_group_are_rendered_as_they_were():
    stored = STORED["nodes"]
    group = WorkerGroup(stored["leader"], stored["children"][-1]["spec"]["template"])
    assert stateful_set(group) == stored["workers"]


@each_resource
def test_the_status_and_its_state_are_read_and_written_back_whole(stored):
    status = Status.model_validate(stored["resource"]["status"])
    assert status.to_manifest() == stored["resource"]["status"]
    state, damage = PolicyState.salvage(status, stored["nextPass"]["time"])
    read = state.model_dump(mode="json", by_alias=True, exclude_unset=True)  # less the keys that are new since
    assert (read, damage) == (stored["resource"]["status"]["state"], [])
    assert PolicyState.load(Status(state=state.to_stored())) == state


@each_resource
def test_the_next_pass_builds_the_status_that_the_release_would_have(stored):
    _, status = next_pass(stored)
    # The release stored defaults too, and lacked the keys that only remember the spec.
    state = PolicyState.load(status)
    state = state.replace(target=None, fixed_draft=None, scale=state.scale.replace(unused_replicas=None))
    if stored is STORED["nodes"]:  # several ranks can now swap their draft, so it is recorded
        assert state.swap.serving.model == "org/small"
        state = state.replace(swap=state.swap.replace(serving=None, starts=()))
    expected = stored["nextPass"]["status"]
    assert state.to_stored() == PolicyState.model_validate(expected["state"]).to_stored()
    assert status.to_manifest() | {"state": expected["state"]} == expected


def test_each_key_of_the_state_has_a_value_other_than_its_default_in_some_resource():
    """Otherwise the tests above would miss its loss."""
    keys = set()
    lived_in = set()

    def visit(value):
        if isinstance(value, dict):
            for each in value.values():
                visit(each)
        elif isinstance(value, StateModel):
            for name in value.model_fields_set:
                keys.add((type(value), name))
                if getattr(value, name) != type(value).model_fields[name].get_default(call_default_factory=True):
                    lived_in.add((type(value), name))
                visit(getattr(value, name))

    for stored in STORED.values():
        visit(PolicyState.model_validate(stored["resource"]["status"]["state"]))
    assert len(keys) == 80  # all that the release has
    assert lived_in == keys
