"""A canary takes its share of the traffic, and is promoted or rolled back on what it measures."""

from dataclasses import replace

import pytest

from specfleet_operator.causes import Cause
from specfleet_operator.kube.names import CANARY_DEPLOYMENT
from tests.support.revisions import Revisions, serving

MINUTE = 12
"""In passes."""


def started(canary=None, new=None, **spec):
    """A resource whose canary has just been given its weight."""
    chat = Revisions(rollout={"canary": {"weight": 50, "duration": "2m"} | (canary or {})}, **spec)
    chat.old = serving()
    chat.new = serving() if new is None else new
    assert chat.change("org/next", passes=2) == ["TryTarget"]
    return chat


@pytest.mark.parametrize("runtime", ["Specfleet", "vLLM"])
def test_a_sound_revision_is_promoted_after_its_duration_and_no_sooner(runtime):
    chat = started(runtime=runtime)
    assert chat.children["Service"]["spec"]["selector"]["app.kubernetes.io/component"] == "gateway"
    assert (chat.run(2 * MINUTE - 2), chat.weight, chat.model()) == ([], 50, "org/big")
    assert chat.condition("Reconciling").startswith("Canary: ")
    assert (chat.run(5), chat.weight, chat.model()) == (["PromoteTarget"], 0, "org/next")


@pytest.mark.parametrize(
    ("new", "figure"),
    [
        ({"token_s": 0.04}, "the time per token is 2.00x the old pods', with a limit of 1.30x"),
        ({"first_token_s": 1.45}, "the time to the first token is 10.00x"),
        ({"failed": 3}, "requests failed, beside 0 of"),
        ({"acceptance": 0.05}, "acceptance is 0.05, beside 0.70"),
    ],
)
def test_a_broken_revision_ends_early_and_frees_its_pods(new, figure):
    chat = started({"duration": "10m"}, serving(**new))
    assert chat.run(2 * MINUTE) == ["RollBack"]
    assert figure in chat.condition("Stalled").split(";")[0]
    assert (chat.run(3), chat.weight, chat.replicas(CANARY_DEPLOYMENT)) == ([], 0, None)


def test_a_deliberately_slower_revision_gets_another_try_with_a_higher_limit():
    chat = started(new=serving(token_s=0.04))
    assert chat.run(2 * MINUTE) == ["RollBack"]
    rollout = {"canary": {"weight": 50, "duration": "1m", "maxSlowdown": 2.5}}
    assert chat.change(passes=2 * MINUTE, rollout=rollout) == ["TryTarget", "PromoteTarget"]


def test_too_little_traffic_prolongs_a_canary_and_then_fails_it():
    chat = started(new=serving(replies=0))
    assert chat.run(2 * MINUTE + 6) == []
    assert chat.run(6, interval_s=30) == []
    assert chat.run(4, interval_s=30) == ["RollBack"]
    assert "too little traffic" in chat.condition("Stalled")


def test_time_that_no_pass_has_seen_does_not_count():
    chat = started()
    chat.run(MINUTE)
    chat.now += 3600
    assert chat.run(1) == []
    assert chat.change(passes=MINUTE, control="Paused") == []
    assert chat.change(passes=1, control="Active") == []


def test_a_restart_fails_it():
    chat = started()
    chat.edit_canary = lambda pod: replace(pod, restarts=1, ready=False, failure=Cause("OutOfMemory", "OOMKilled"))
    assert chat.run(1) == ["RollBack"]
    assert "has restarted: OOMKilled" in chat.condition("Stalled")


@pytest.mark.parametrize(("replicas", "weight", "pods"), [(1, 10, 1), (10, 10, 1), (40, 10, 4), (4, 50, 4)])
def test_no_canary_pod_gets_much_more_than_an_old_one(replicas, weight, pods):
    chat = started({"weight": weight}, replicas=replicas)
    assert chat.weight <= 100 * 1.15 / replicas, "only one pod is ready"
    chat.run(1)
    assert (chat.replicas(CANARY_DEPLOYMENT), chat.weight, chat.replicas()) == (pods, weight, replicas)


def test_its_measurements_steer_nothing_and_the_replicas_do_not_shrink_meanwhile():
    chat = Revisions(replicas=3)
    chat.old = serving()
    chat.new = serving(acceptance=0.4, replies=1000)
    chat.change("org/next", passes=3, rollout={"canary": {}}, autoscaling={"scaleDownDelay": "30s"})
    chat.run(5, interval_s=30)
    assert (chat.status["speculation"]["acceptanceRate"], chat.replicas()) == (0.7, 3)
    chat.change("org/big", passes=MINUTE)
    assert chat.replicas() < 3


def test_it_captures_nothing():
    chat = started(draft={"model": "org/small", "learning": {"store": {"claimName": "drafts"}}})
    assert "--capture" in str(chat.container("Deployment")["args"])
    assert "--capture" not in str(chat.container(CANARY_DEPLOYMENT)["args"])


def test_a_second_change_starts_again_with_no_traffic():
    chat = started()
    chat.run(MINUTE)
    chat.edit_canary = lambda pod: replace(pod, current=False)
    assert (chat.change("org/tiny", passes=1), chat.weight) == (["TryTarget"], 0)
    chat.edit_canary = lambda pod: pod
    assert (chat.run(2 * MINUTE - 2), chat.model(CANARY_DEPLOYMENT), chat.model()) == ([], "org/tiny", "org/big")


@pytest.mark.parametrize(
    ("trouble", "actions"),
    [
        ({"failure": Cause("EngineCannotStart", "gone")}, ["PromoteTarget"]),
        ({"unschedulable": "Insufficient nvidia.com/gpu"}, ["PromoteTarget"]),
        ({"failure": Cause("OutOfMemory", "it loads again"), "failure_until": 1e9}, []),
    ],
)
def test_a_repair_of_a_fleet_that_stays_down_needs_only_the_check_and_a_restart_is_not_that(trouble, actions):
    chat = Revisions(rollout={"canary": {}})
    since = chat.now
    chat.edit_replica = lambda pod: replace(pod, ready=False, unready_since=since, **trouble)
    assert chat.change("org/next") == ["TryTarget"]
    chat.now += 15 * 60
    assert chat.run(1) == actions


@pytest.mark.parametrize(
    ("split", "figure"),
    [
        ({"canary": 90, "stable": 5000, "rejected": 10}, "10 of 100 requests were invalid or too long for it"),
        ({"canary": 30, "unknown_model": 270}, "270 of 300 requests name a model or an adapter that it lacks"),
    ],
)
def test_requests_that_only_the_old_revision_can_answer_fail_it(split, figure):
    chat = Revisions(rollout={"canary": {}})
    chat.split = split
    assert chat.change("org/next") == ["TryTarget", "RollBack"]
    assert figure in chat.condition("Stalled")


@pytest.mark.parametrize(("answered", "actions"), [(50, []), (500, ["PromoteTarget"])])
def test_a_rejection_counts_by_its_share_and_outlasts_the_gateways_counts(answered, actions):
    chat = started()
    chat.split = {"canary": 100 + answered, "rejected": 2}
    chat.run(1)
    chat.split = {}
    assert chat.run(3 * MINUTE) == actions


def test_it_does_not_pass_while_the_gateways_counts_are_unknown():
    chat = Revisions(rollout={"canary": {"duration": "1m"}})
    chat.old = chat.new = serving()
    chat.split = {}
    assert chat.change("org/next", passes=2 * MINUTE) == ["TryTarget"]


def test_a_canary_on_vllm_waits_for_a_gateway_that_can_front_it():
    chat = Revisions(rollout={"canary": {}})
    chat.change(passes=1, runtime="vLLM")
    assert "--runtime=vllm" in chat.container("gateway/Deployment")["args"] and CANARY_DEPLOYMENT not in chat.children
    chat.run(2)
    assert chat.weight == 10 and chat.children["plugin/ConfigMap"]["binaryData"]
    assert chat.container("Deployment")["command"][0] == "specfleet"
