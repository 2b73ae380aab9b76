"""No value in a stored status stops the passes."""

import copy
import json
import random
from functools import partial

import pytest

from specfleet_api.kube.salvage import salvage
from specfleet_api.policy import K_LIMIT
from specfleet_api.resource import REPLICA_LIMIT, SpeculativeDeployment
from specfleet_api.status import Status
from specfleet_operator.kube.names import DRAFT_ANNOTATION, SETTINGS_ANNOTATION
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.recovery import decide_from_stored
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.children import render
from specfleet_operator.runtimes.reading import ReplicaLoad, Traffic
from specfleet_operator.status.build import Outcome, build_status
from tests.support.operator import Fleet, pod, resource
from tests.support.release import STORED

WILD = [None, True, -7, 0, 1e-320, 0.5, 31, 19_999, 4e9, 1e14, 1e308, 10**30, "", "x y", "9999-12-31T23:59:59-23:00"]
WILD += ["0000-01-01T00:00:00Z", [], [[]], [1, "a"], {}, {"a": {"b": 1}}]
TRAFFIC = Traffic(seconds=5, arrived=50, finished=40, tokens=900, first_token={0.1: 30}, per_token={0.01: 30})
PODS = (pod(rate=0.7, load=ReplicaLoad(0.5, 3, 0), traffic=TRAFFIC, levels=(90, 60, 40, 20)), pod("b"))


def recovered(state, now, observed=None, deciding=None, **spec):
    observed = observed or Observation(PODS)
    deciding = deciding or partial(decide, resource(**spec).spec, observed, now=now)
    return decide_from_stored(deciding, Status(state=state), observed, now=now)


@pytest.fixture
def fleet():
    fleet = Fleet(replicas=3)
    fleet.run(3, *PODS)
    return fleet


@pytest.mark.parametrize(("key", "value"), [("k", -7), ("k", "deep"), ("ceiling", -1), ("switchedAt", 4e9)])
def test_the_bad_part_of_the_state_is_reset_and_named_and_the_rest_is_kept(fleet, key, value):
    stored = fleet.state.to_stored()
    stored["depth"][key] = value
    found = recovered(stored, fleet.now, replicas=3)
    assert (found.decision.policy.k, found.reset.action) == (4, "ResetState")
    assert f"status.state.depth.{key} was {value!r}" in found.reset.reason
    assert found.state == fleet.state.replace(depth=PolicyState().depth)


def test_a_part_that_makes_the_policy_raise_is_found_and_any_other_error_is_passed_on(fleet):
    def deciding(state):
        assert not state.evidence.trials, "too many trials"
        return fleet.decision

    found = recovered(fleet.state.to_stored(), fleet.now, deciding=deciding)
    assert "status.state.evidence raised AssertionError: too many trials" in found.reset.reason
    assert found.state.depth == fleet.state.depth
    with pytest.raises(ZeroDivisionError):
        recovered(fleet.state.to_stored(), fleet.now, deciding=lambda _: 1 / 0)


def test_a_state_that_is_lost_takes_from_the_live_template_what_keeps_the_pods():
    annotations = {SETTINGS_ANNOTATION: "a" * 16, DRAFT_ANNOTATION: "b" * 16}
    live = {"spec": {"replicas": 3, "template": {"metadata": {"annotations": annotations}}}}
    stored = {"podSettings": 7, "swap": [], "scale": {"replicas": -1}}
    found = recovered(stored, 1000, Observation(children={"Deployment": live}), autoscaling={})
    assert (found.state.pod_settings, found.state.swap.restart, found.decision.replicas) == ("a" * 16, "b" * 16, 3)


def places(value):
    """Each (container, key) in a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("name", STORED)
def test_whatever_is_stored_a_pass_ends_with_a_sane_decision_and_a_status_that_needs_no_more_repair(name):
    rng = random.Random(name)
    stored = STORED[name]
    now = stored["nextPass"]["time"]
    for _ in range(100):
        status = copy.deepcopy(stored["resource"]["status"])
        for container, key in rng.sample([*places(status)], rng.choice([1, 3, 10])):
            container[key] = copy.deepcopy(rng.choice(WILD))
        readable, damage = salvage(Status, status)
        deployment = SpeculativeDeployment.model_validate(stored["resource"] | {"status": readable})
        observed = Observation(PODS, alerts=tuple(readable.alerts or ()))
        deciding = partial(decide, deployment.spec, observed, now=now)
        decision = decide_from_stored(deciding, readable, observed, now=now, damage=damage).decision
        assert 0 <= decision.policy.k <= K_LIMIT and 0 <= decision.replicas <= REPLICA_LIMIT, status
        render(deployment, decision, "engine:1", "token", observed=observed, now=now)
        written = build_status(deployment, observed, decision, Outcome("engine:1"), now=now).to_manifest()
        again, damage = salvage(Status, json.loads(json.dumps(written, allow_nan=False)))
        assert (damage, PolicyState.salvage(again, now)[1]) == ([], []), status
