"""Flux, Argo CD and `kubectl wait` read each state of an endpoint rightly."""

import pytest

from specfleet_operator.causes import Cause
from specfleet_operator.status.endpoint import EndpointOutcome, build_endpoint_status
from tests.support.endpoint_passes import built, endpoint, key_secrets, member, observation, tenants
from tests.support.gitops_health import argo, kstatus
from tests.support.operator import pod

WELL = ("Current", "Healthy", "True")
BUSY = ("InProgress", "Progressing", "False")
FAILED = ("Failed", "Degraded", "False")
LAGGING = EndpointOutcome(lagging=("a",))
CRASHING = pod("b", ready=False, failure=Cause("OutOfMemory", "the endpoint was OOMKilled"))
TWO = {"tenants": tenants("web", "batch")}


def after(resource, now=0, outcome=None, **seen):
    observed = observation(**{"pods": (pod("a"), pod("b"))} | seen)
    status = build_endpoint_status(resource, observed, built(resource, observed), outcome or EndpointOutcome(), now=now)
    return resource.model_copy(update={"status": status})


def verdicts(resource):
    found = resource.to_manifest() | {"kind": "SpeculativeEndpoint"}
    conditions = {each.type: each for each in resource.status.conditions}
    degraded = conditions["Degraded"].reason if "Degraded" in conditions else None
    return (kstatus(found), argo(found)[0], conditions["Ready"].status), degraded


@pytest.mark.parametrize(
    ("spec", "seen", "expected"),
    [
        ({}, {}, (WELL, None)),
        ({"tenants": []}, {}, (WELL, None)),
        ({}, {"pods": ()}, (BUSY, None)),
        ({}, {"pods": (pod("a"), pod("b", current=False))}, (BUSY, None)),
        ({}, {"outcome": LAGGING}, (BUSY, None)),
        ({}, {"pods": (CRASHING,)}, (FAILED, "OutOfMemory")),
        ({}, {"pods": (pod("a"), CRASHING)}, (("InProgress", "Progressing", "True"), "OutOfMemory")),
        ({}, {"members": ()}, (BUSY, "NothingSelected")),
        ({"spillover": [{"url": "https://eu.example.com"}]}, {"members": ()}, (BUSY, "NothingSelected")),
        ({}, {"members": (member(apiKeySecret="key"),)}, (FAILED, "MemberNeedsKey")),
        ({}, {"members": (member("a"), member("b"))}, (WELL, "ModelShared")),
        ({}, {"members": (member(old_pods=("p",)),)}, (WELL, None)),
        ({"tenants": []}, {"members": (member(old_pods=("p",)),)}, (WELL, "MemberTooOld")),
        (TWO, {"secrets": key_secrets(web=b"w")}, (WELL, "SecretMissing")),
        (TWO, {}, (BUSY, "SecretMissing")),
        (TWO, {"secrets": key_secrets(web=b"w", batch=b"w")}, (FAILED, "KeyShared")),
        ({"tlsSecret": "tls"}, {"pods": (), "secrets": {"tls": {"tls.crt": b""}}}, (BUSY, "KeyMissing")),
        ({"tlsSecret": "tls"}, {}, (WELL, "SecretMissing")),
        ({}, {"outcome": EndpointOutcome(Cause("HostNotAllowed", "no"))}, (FAILED, "HostNotAllowed")),
    ],
)
def test_each_state(spec, seen, expected):
    assert verdicts(after(endpoint(**spec), **seen)) == expected


def test_what_another_tool_may_still_make_stalls_only_after_ten_minutes():
    waiting = after(after(endpoint(), members=()), now=599, members=())
    assert verdicts(waiting) == (BUSY, "NothingSelected")
    stalled = after(waiting, now=600, members=())
    assert verdicts(stalled) == (FAILED, "NothingSelected")
    assert verdicts(after(stalled, now=601)) == (WELL, None)


def test_a_rotation_leaves_ready_alone_and_is_named_if_it_does_not_arrive():
    rotating = after(after(endpoint()), outcome=LAGGING)
    assert verdicts(rotating) == (("InProgress", "Progressing", "True"), None)
    assert verdicts(after(rotating, outcome=EndpointOutcome(lagging=("a",), lag_s=181)))[1] == "ConfigPending"
