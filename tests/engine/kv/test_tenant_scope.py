"""Tenants share nothing, in any cache, and no salt stands for a tenant."""

import hashlib
from dataclasses import replace

from specfleet_api.cache_scope import CacheScope
from specfleet_api.generation import Chat, Message
from specfleet_gateway.router.proxy.body import read_body
from specfleet_gateway.util.prefix_hash import hash_request
from specfleet_store.tenants import NO_TENANT, Tenant
from tests.support.engine import ask, build, stream, watch_draft
from tests.support.kv import push_out

CHAT = Chat((Message("system", "Be brief and kind. " * 16), Message("user", "The test came back positive. " * 4)))


def cached(engine, tenant, **fields):
    return stream(engine, [replace(ask(CHAT, max_tokens=4, **fields), tenant=tenant)])[0][-1].cached_tokens


def test_the_target_and_the_draft_compute_even_the_system_prompt_for_each_tenant(tiny):
    engine = build(tiny.target, tiny.draft, mode="fixed")
    drafted = watch_draft(engine)
    for tenant in (Tenant("a"), Tenant("b"), NO_TENANT):
        drafted.clear()
        assert cached(engine, tenant, user="ann") == 0
        assert sum(drafted) > 400
    assert cached(engine, Tenant("a", priority=3), user="ann") > 400
    assert cached(engine, Tenant("a"), user="ann", salt="other") == 0


def test_the_host_tier_keeps_tenants_apart(tiny):
    engine = build(tiny.target, kv_size="2Mi", host_offload="8Mi")
    hits = []
    for name in "aba":
        hits.append(bool(cached(engine, Tenant(name))))
        push_out(engine)
    assert hits == [False, False, True]


def test_no_salt_or_end_user_stands_for_a_tenant():
    scope = CacheScope("s", tenant="a")
    key = CacheScope("s").shared_key("kv")
    spelled = ["a", "as", "sa", "a\0s", "s\0a", f"{key}a", f"\xfe{key}a", f"\udcfe{key}a", scope.shared_key("kv")]
    others = [CacheScope(salt, tenant=tenant) for salt in spelled for tenant in ("", "b")]
    others += [CacheScope("s"), CacheScope("s", end_user="a"), CacheScope("s", adapter="a"), CacheScope(tenant="a")]
    keys = [each.private_key("kv") for each in (scope, *others)]
    assert len(set(keys)) == len(keys)


def test_the_keys_of_requests_without_a_tenant_are_those_of_the_last_release():
    assert CacheScope("salt").private_key("kv") == hashlib.sha256(b"kv\0salt").hexdigest()


def test_routing_hashes_differ_between_tenants():
    routed = [hash_request(replace(ask(CHAT), tenant=Tenant(name))) for name in ("", "a", "b")]
    proxied = [read_body(b'{"prompt": "%s"}' % (b"x" * 400), "", tenant=name).hashes for name in ("", "a", "b")]
    digests = [digest for hashes in routed + proxied for digest in hashes.digests.values()]
    assert len(set(digests)) == len(digests) >= 18
