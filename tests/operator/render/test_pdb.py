from datetime import UTC, datetime

import pytest

from specfleet_operator.kube.manifests import pdb_covers
from specfleet_operator.observe.pods import owned_pods
from specfleet_operator.observe.snapshot import Observation, Pod
from specfleet_operator.render.pdb import LOADING_PATIENCE_S, PATIENCE_S, pdb_spec

NOW = 1_000_000


def pods(ready, unready=0, for_s=PATIENCE_S + 1, unschedulable="no GPU"):
    return (
        *[Pod("a")] * ready,
        *[Pod("b", ready=False, unready_since=NOW - for_s, unschedulable=unschedulable)] * unready,
    )


def evictable(replicas, pods, **children):
    """The disruption controller's sum."""
    away = pdb_spec("chat", replicas, Observation(pods, children), NOW)["maxUnavailable"]
    return max(0, sum(pod.ready for pod in pods) - max(0, replicas - away))


@pytest.mark.parametrize(("replicas", "expected"), [(1, 1), (2, 1), (10, 1), (11, 2), (1000, 100)])
def test_a_tenth_of_a_healthy_fleet_may_go_at_once(replicas, expected):
    assert evictable(replicas, pods(replicas)) == expected


def test_a_drain_waits_for_a_replacement_but_not_for_ever():
    assert evictable(2, pods(1)) == 0
    assert evictable(2, pods(1, 1, for_s=PATIENCE_S - 1)) == 0
    assert evictable(2, pods(1, 1)) == 1


def test_a_drain_waits_longer_for_a_replacement_that_is_loading():
    assert evictable(2, pods(1, 1, unschedulable=None)) == 0
    assert evictable(2, pods(1, 1, for_s=LOADING_PATIENCE_S + 1, unschedulable=None)) == 1


@pytest.mark.parametrize(("ready", "expected"), [(None, 10), ("False", 20), ("True", None)])
def test_a_pod_is_missing_since_it_was_made_or_was_last_ready(ready, expected):
    def owned(uid, owner):
        return {"uid": uid, "name": uid, "ownerReferences": [{"uid": owner, "controller": True}]}

    conditions = [{"type": "Ready", "status": ready, "lastTransitionTime": "1970-01-01T00:00:20Z"}] if ready else []
    metadata = owned("pod", "set") | {"creationTimestamp": "1970-01-01T00:00:10Z"}
    pod = {"metadata": metadata, "spec": {"containers": []}, "status": {"conditions": conditions}}
    (found,) = owned_pods({"metadata": {"uid": "ours"}}, [{"metadata": owned("set", "ours")}], [pod], "")
    assert found.unready_since == expected


def test_replicas_beyond_the_clusters_room_do_not_use_up_the_budget():
    assert evictable(8, pods(3, 5)) == 1


def test_a_stuck_surge_pod_does_not_widen_the_budget():
    assert evictable(2, pods(2, 1)) == 1


@pytest.mark.parametrize(("for_s", "expected"), [(PATIENCE_S - 1, 0), (PATIENCE_S + 1, 1)])
def test_replicas_that_a_quota_refuses_do_not_use_up_the_budget(for_s, expected):
    since = datetime.fromtimestamp(NOW - for_s, UTC).isoformat()
    conditions = [{"type": "ReplicaFailure", "status": "True", "lastTransitionTime": since}]
    assert evictable(8, pods(3), Deployment={"status": {"conditions": conditions}}) == expected


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator} | ({"values": values} if values else {})]}


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ({}, None),
        ({"matchLabels": {"a": "1"}}, {"matchLabels": {"a": "1", "b": "1"}}),
        (term("a", "In", "1", "2"), term("b", "In", "1")),
        (term("b", "NotIn", "1"), term("a", "NotIn", "1")),
        (term("a", "Exists"), term("b", "Exists")),
        (term("b", "DoesNotExist"), term("a", "DoesNotExist")),
    ],
)
def test_whether_another_budget_covers_the_pods(yes, no):
    assert pdb_covers({"spec": {"selector": yes}}, {"a": "1"})
    assert not pdb_covers({"spec": {"selector": no}}, {"a": "1"})
