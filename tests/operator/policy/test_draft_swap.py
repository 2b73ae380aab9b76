"""A change of draft while serving: the canary, the other replicas, and the draft that new pods start with."""

from dataclasses import replace

import pytest

from specfleet_api.settings import DraftChoice
from specfleet_operator.causes import Cause
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.draft_swap import verdict
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.runtimes.reading import DraftAttempt, Reading
from tests.support.operator import IDLE, Fleet, pod, resource
from tests.support.rendering import rendered

OLD = DraftChoice("org/small")
NEW = DraftChoice("org/better")


def running(name, draft=OLD, attempt=None, error=""):
    return pod(name, reading=Reading(IDLE, draft=draft, attempt=attempt and DraftAttempt(attempt, error)))


def changing():
    fleet = Fleet()
    fleet.edit(draft={"model": NEW.model})
    return fleet


def test_one_replica_tries_a_draft_before_the_others_and_new_pods_get_it():
    fleet = changing()
    before = rendered()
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
    before = rendered()
    after = rendered(state=fleet.state, **fleet.fields)
    assert "--draft=org/better" in after["ConfigMap"]["data"].values()
    assert after["Deployment"]["spec"]["template"] != before["Deployment"]["spec"]["template"]


def test_a_new_target_gets_its_draft_at_once_and_old_pods_keep_theirs():
    def starts_with(made, now):
        (container,) = made["Deployment"]["spec"]["template"]["spec"]["containers"]
        (variable,) = (each for each in container["env"] if each["name"] == "SPECFLEET_DRAFT_FLAG")
        return now["ConfigMap"]["data"][variable["valueFrom"]["configMapKeyRef"]["key"]]

    fleet = changing()
    first = rendered()
    fleet.edit(target={"model": "org/other"})
    fleet.run(1, replace(running("a"), current=False))
    second = rendered(state=fleet.state, **fleet.fields)
    for now in (second, rendered(state=fleet.state, **fleet.fields | {"draft": None})):
        assert [starts_with(made, now) for made in (first, second)] == ["--draft=org/small", "--draft=org/better"]
