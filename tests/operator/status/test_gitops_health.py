"""Flux, Argo CD and `kubectl wait` read each state of a resource rightly."""

import itertools

import pytest

from specfleet_operator.causes import Cause
from specfleet_operator.runtimes.reading import Reading
from specfleet_operator.status.build import Outcome
from tests.support.gitops_health import argo, kstatus
from tests.support.operator import pod, resource
from tests.support.statuses import after

GATED = Cause("EngineCannotStart", "org/big is gated")
REFUSED = Outcome(stall=Cause("ImageNotAllowed", "image evil:1 is not on the allow-list"))
WELL = ("Current", "Healthy", "True")
BUSY = ("InProgress", "Progressing", "False")
FAILED = ("Failed", "Degraded", "False")


def conditions(found):
    return {each["type"]: each for each in found["status"]["conditions"]}


def verdicts(found):
    return kstatus(found), argo(found)[0], conditions(found)["Ready"]["status"]


@pytest.mark.parametrize(
    ("pods", "options", "expected"),
    [
        pytest.param([], {}, BUSY, id="no pod yet"),
        pytest.param([pod(ready=False)], {}, BUSY, id="loading"),
        pytest.param([pod()], {"replicas": 2}, BUSY, id="one of two"),
        pytest.param([pod(), pod("old", current=False)], {}, BUSY, id="rolling out"),
        pytest.param([pod(rate=0.8)], {}, WELL, id="serving"),
        pytest.param([], {"replicas": 0}, WELL, id="scaled to zero"),
        pytest.param([pod(reading=Reading(problem="timed out"))], {}, WELL, id="metrics missing"),
        pytest.param([pod()], {"speculation": {"mode": "Disabled"}}, WELL, id="disabled"),
        pytest.param([pod(rate=0.1)], {"control": "Advisory"}, WELL, id="advisory"),
        pytest.param([pod(), pod("b")], {}, ("InProgress", "Progressing", "True"), id="scaling down"),
        pytest.param([pod(ready=False, failure=GATED)], {}, FAILED, id="cannot start"),
        pytest.param([pod()], {"outcome": REFUSED}, FAILED, id="refused"),
        pytest.param([pod()], {"control": "Paused"}, ("Current", "Suspended", "True"), id="paused"),
        pytest.param([], {"control": "Paused"}, ("InProgress", "Suspended", "False"), id="paused from the start"),
    ],
)
def test_each_state(pods, options, expected):
    assert verdicts(after(*pods, **options)) == expected


def test_fallback_is_healthy():
    found = after(pod(rate=0.05), passes=4)
    assert conditions(found)["Speculating"]["reason"] == "Fallback"
    assert verdicts(found) == WELL


def test_a_status_of_an_older_spec_counts_for_nothing():
    edited = [after(pod()), after(pod(ready=False, failure=GATED))]
    for found in edited:
        found["metadata"]["generation"] += 1
    for found in (*edited, resource().to_manifest()):
        assert (kstatus(found), argo(found)[0]) == ("InProgress", "Progressing")


def test_argo_cd_copes_without_a_status():
    assert argo({"metadata": {"generation": 1}, "spec": {}})[0] == "Progressing"
    assert argo({"metadata": {"generation": 1}, "spec": {}, "status": {"observedGeneration": 1}})[0] == "Progressing"


def test_argo_cd_shows_the_cause():
    assert argo(after(pod(ready=False, failure=GATED)))[1] == "EngineCannotStart: org/big is gated"


def test_no_mix_of_pods_sets_the_tools_at_odds():
    kinds = [{}, {"ready": False}, {"current": False}, {"ready": False, "failure": GATED}]
    kinds.append({"ready": False, "unschedulable": "Insufficient nvidia.com/gpu"})
    fleets = [fleet for size in range(4) for fleet in itertools.combinations_with_replacement(kinds, size)]
    specs = [{"replicas": 0}, {"replicas": 2}, {"autoscaling": {}}, {"control": "Advisory"}]
    for fleet, spec in itertools.product(fleets, specs):
        found = after(*(pod(str(number), **kind) for number, kind in enumerate(fleet)), passes=2, **spec)
        true = {kind for kind, each in conditions(found).items() if each["status"] == "True"}
        assert "Stalled" not in true or not true & {"Ready", "Reconciling"}
        assert true & {"Ready", "Reconciling", "Stalled"}
        assert verdicts(found)[:2] in (WELL[:2], BUSY[:2], FAILED[:2])
        # kubectl wait passes over a condition of another generation.
        assert {each["observedGeneration"] for each in conditions(found).values()} == {found["metadata"]["generation"]}
