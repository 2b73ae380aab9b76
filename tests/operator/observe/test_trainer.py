"""Reading the trainer Job. Its termination message comes from a pod, so nothing in it is trusted."""

import json

import pytest

from specfleet_api.learning import RoundReport
from specfleet_operator.observe.trainer import BINDING_S, STARTING_S, claim_problem, is_unbound, read_trainer

ROUND = {"trained_tokens": 9, "held_out_tokens": 3, "acceptance_before": 0.5, "acceptance_after": 0.7, "margin": 0.1}
STORE = {"promoted": 1, "versions": [1], "new_tokens": 0}
EPOCH = "1970-01-01T00:00:00Z"


def job(condition):
    conditions = [{"type": condition, "status": "True", "message": "past its deadline"}]
    return {"metadata": {"uid": "job"}, "status": {"conditions": conditions}}


def ended_pod(message, exit_code=0, owner="job", **ended):
    container = {"name": "engine", "state": {"terminated": {"exitCode": exit_code, "message": message, **ended}}}
    return {
        "metadata": {"creationTimestamp": EPOCH, "ownerReferences": [{"uid": owner, "controller": True}]},
        "status": {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [container]},
    }


def test_only_the_jobs_own_pod_can_report():
    assert read_trainer(job("Complete"), [ended_pod(json.dumps(ROUND))], now=0).report == RoundReport(**ROUND)
    assert read_trainer(job("Complete"), [ended_pod(json.dumps(ROUND), owner="other")], now=0).report is None


@pytest.mark.parametrize(
    "report",
    [
        {},
        "text",
        ROUND | {"acceptance_after": 7},
        ROUND | {"margin": -1},
        ROUND | {"margin": float("nan")},
        STORE | {"versions": [-1]},
        STORE | {"versions": list(range(1, 100))},
        STORE | {"new_tokens": 10**30},
    ],
)
def test_an_impossible_report_is_a_failure(report):
    found = read_trainer(job("Complete"), [ended_pod(json.dumps(report))], now=0)
    assert found.report is None and "without a report" in found.failure


@pytest.mark.parametrize(
    ("pods", "cause"),
    [
        ([ended_pod("Step 1\nerror: too little data\n", 78)], "too little data"),
        ([ended_pod("", 137, reason="OOMKilled")], "raise draft.learning.resources.limits.memory"),
        ([ended_pod("error: the disk is full", 1)], "the trainer exited with 1: the disk is full"),
        ([], "past its deadline"),
    ],
)
def test_a_failure_names_its_cause(pods, cause):
    assert cause in read_trainer(job("Failed"), pods, now=0).failure


@pytest.mark.parametrize("has_pod", [False, True])
def test_a_trainer_that_does_not_start_is_named_in_time(has_pod):
    metadata = {"uid": "job", "name": "trainer", "creationTimestamp": "1970-01-01T00:00:01Z"}
    creating = {"name": "engine", "state": {"waiting": {"reason": "ContainerCreating"}}}
    pod = {
        "metadata": metadata | {"ownerReferences": [{"uid": "job", "controller": True}]},
        "spec": {"containers": [{"name": "engine"}]},
        "status": {"phase": "Pending", "containerStatuses": [creating]},
    }
    early, late = (read_trainer({"metadata": metadata}, [pod] * has_pod, now) for now in (STARTING_S, 2 * STARTING_S))
    assert early.waiting is None and ("ContainerCreating" if has_pod else "ResourceQuota") in late.waiting


def test_a_new_claim_has_time_to_be_bound():
    claim = {"metadata": {"creationTimestamp": "1970-01-01T00:00:01Z"}, "status": {"phase": "Pending"}}
    assert claim_problem("drafts", claim) is None
    assert [is_unbound(claim, now) for now in (BINDING_S, 2 * BINDING_S)] == [False, True]
    assert "being deleted" in claim_problem("drafts", {"metadata": {"deletionTimestamp": EPOCH}})
