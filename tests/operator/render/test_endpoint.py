"""The config file and the children of a SpeculativeEndpoint."""

from dataclasses import replace
from hashlib import sha256

import pytest

from specfleet_api.endpoint_config import parse_config
from specfleet_operator.causes import Cause
from specfleet_operator.observe.endpoint_snapshot import Children, Member
from specfleet_operator.render.endpoint import endpoint_settings
from tests.support.certificates import Authority
from tests.support.endpoint_passes import (
    built,
    endpoint,
    key_secrets,
    member,
    observation,
    rendered_endpoint,
    tenants,
)
from tests.support.operator import pod

KEY = "SPECFLEET_API_KEY"
TWO = endpoint(tenants=tenants("web", "batch"))


def keys(result):
    """Each tenant's digests, as the pods would read them."""
    config = parse_config(result.config.to_text().encode())
    assert not config.allow_anonymous
    return {tenant.name: set(tenant.key_digests) for tenant in config.tenants}


def digests(*texts):
    return {sha256(text).hexdigest() for text in texts}


def reasons(result):
    return [problem.reason for problem in result.problems]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (None, "SecretMissing"),
        ({"api-key": b"b"}, "KeyMissing"),
        ({f"{KEY}_PREVIOUS": b"b"}, "KeyMissing"),
        ({KEY: b"\xef\xbb\xbf\r\n"}, "KeyInvalid"),
        ({KEY: b"two\nlines"}, "KeyInvalid"),
        ({KEY: "secret".encode("utf-16")}, "KeyInvalid"),
    ],
)
def test_a_bad_secret_shuts_out_its_own_tenant_and_no_other(data, reason):
    before = built(TWO, observation(secrets=key_secrets(web=b"w", batch=b"b"))).config
    result = built(TWO, observation(before, secrets=key_secrets(web=b"w") | {"batch-key": data}))
    assert (keys(result), reasons(result)) == ({"web": digests(b"w"), "batch": set()}, [reason])
    assert "tenant batch" in result.problems[0].message


def test_an_endpoint_that_has_lost_its_keys_or_its_tenants_stays_closed():
    assert keys(built(TWO, observation())) == {"web": set(), "batch": set()}
    assert keys(built(endpoint(tenants=[]), observation())) == {}
    assert built(endpoint(), observation()).config.allow_anonymous


def test_two_keys_overlap_and_read_the_same_from_any_editor():
    secrets = {
        "web-key": {KEY: b"\xef\xbb\xbfnew\r\n", f"{KEY}_PREVIOUS": b"old\n"},
        "batch-key": {KEY: b"b", f"{KEY}_PREVIOUS": b"\xef\xbb\xbf\r\n"},
    }
    result = built(TWO, observation(secrets=secrets))
    assert (keys(result), reasons(result)) == ({"web": digests(b"new", b"old"), "batch": digests(b"b")}, [])


def test_a_shared_key_stays_with_the_tenant_that_had_it_and_is_otherwise_refused():
    shared = key_secrets(web=b"same", batch=b"same")
    result = built(TWO, observation(secrets=shared))
    assert (keys(result), reasons(result)) == ({"web": set(), "batch": set()}, ["KeyShared"])
    before = built(TWO, observation(secrets=key_secrets(web=b"w", batch=b"same"))).config
    result = built(TWO, observation(before, secrets=shared))
    assert (keys(result), reasons(result)) == ({"web": set(), "batch": digests(b"same")}, ["KeyShared"])


def test_a_new_operator_writes_the_same_file_before_its_members_have_had_a_pass():
    before = built(endpoint(), observation()).config
    unseen = (replace(member(), fleet=None), replace(member("new"), fleet=None), Member("odd", None))
    result = built(endpoint(), observation(before, members=unseen))
    assert (result.config, reasons(result)) == (before, ["MemberPending", "MemberUnreadable"])


def test_an_open_endpoint_gets_no_token_of_a_deployment_with_a_key():
    keyed = member("private", apiKeySecret="key")
    # The spec in force differs from the one that is written while a new revision is on trial, or has failed.
    halves = [replace(member("private"), fleet=keyed.fleet), replace(keyed, fleet=member("private").fleet)]
    for each in (keyed, *halves):
        result = built(endpoint(), observation(members=(member(), each)))
        assert "private" not in result.config.to_text()
        assert (result.models, reasons(result)) == (("chat", "org/big"), ["MemberNeedsKey"])
    assert "token-of-private" in built(endpoint(tenants=[]), observation(members=(keyed,))).config.to_text()


def test_a_shared_model_name_is_replaced_by_names_that_lead_to_one_member():
    result = built(
        endpoint(), observation(members=(member("a", adapters=["sql", "law"]), member("b", adapters=["sql"])))
    )
    assert result.models == ("a", "a:sql", "b", "b:sql", "law")
    assert reasons(result) == ["ModelShared", "ModelShared"]
    assert "must ask for a:sql or b:sql" in result.problems[1].message


def test_a_spillover_target_with_a_bad_secret_is_left_out():
    authority = Authority().certificate
    targets = [{"url": f"https://{name}.Example.com/", "apiKeySecret": name} for name in ("eu", "us", "gone")]
    secrets = {
        "eu": {KEY: b"e\n", "ca.crt": f"\ufeff{authority}".encode()},
        "us": {KEY: b"u", "ca.crt": b"not a certificate"},
    }
    result = built(endpoint(spillover=targets), observation(secrets=secrets))
    [target] = result.config.spillover
    assert (target.url, target.api_key, target.ca_certificate) == ("https://eu.example.com", "e", authority.strip())
    assert reasons(result) == ["KeyInvalid", "SecretMissing"]


def test_no_tenant_member_or_target_is_in_the_pod_template():
    plain = rendered_endpoint()["Deployment"]
    changed = rendered_endpoint(
        observation(members=(member("other"),)), tenants=tenants("web"), spillover=[{"url": "https://eu.example.com"}]
    )
    assert changed["Deployment"] == plain


def test_the_digest_of_a_stored_spec_never_changes():
    assert endpoint_settings(endpoint().spec) == "a8a75f7af881df6a"


def test_a_new_default_image_waits_until_the_pods_roll_anyway():
    def image(pods=(), **spec):
        running = Children({"endpoint/Deployment": rendered_endpoint()["Deployment"]})
        deployment = rendered_endpoint(observation(workload=running, pods=pods), image="engine:2", **spec)["Deployment"]
        return deployment["spec"]["template"]["spec"]["containers"][0]["image"]

    assert (image(replicas=5), image(tlsSecret="tls")) == ("engine:1", "engine:2")
    crashing = pod("b", ready=False, failure=Cause("EngineCrashing", "No such command 'endpoint'"))
    assert (image((pod("a"), crashing)), image((crashing,))) == ("engine:1", "engine:2")


def test_only_the_certificate_and_its_key_are_mounted_and_the_metrics_port_is_not_published():
    children = rendered_endpoint(tlsSecret="chat-control")
    volumes = children["Deployment"]["spec"]["template"]["spec"]["volumes"]
    mounted = {each["secret"]["secretName"]: [item["key"] for item in each["secret"]["items"]] for each in volumes[2:]}
    assert mounted == {"llm-endpoint": ["config.json"], "chat-control": ["tls.crt", "tls.key"]}
    assert [(port["targetPort"], port["appProtocol"]) for port in children["Service"]["spec"]["ports"]] == [
        (8000, "https")
    ]


@pytest.mark.parametrize("odd", ["\x7f", "\x85", "\x9f", "\u2028", "\ufffe"])
def test_no_name_that_the_crds_allow_makes_the_pods_refuse_their_keys(odd):
    resource = endpoint(tenants=tenants("web"), spillover=[{"url": "https://v1"}])
    result = built(resource, observation(members=(member(model=f"org/a{odd}b"),), secrets=key_secrets(web=b"w")))
    assert parse_config(result.config.to_text().encode()) == result.config
