"""The salt that keeps end users apart in vLLM's prefix cache."""

import json

import pytest

from specfleet_api import cache_scope as api_cache_scope
from specfleet_vllm.cache_scope import END_USER_FIELDS, scoped


def salt_of(**fields):
    document = json.loads(scoped(json.dumps({"prompt": "é", **fields}).encode()))
    assert document["prompt"] == "é"
    return document.get("cache_salt")


def test_the_fields_are_those_of_the_bundled_engine():
    assert END_USER_FIELDS == api_cache_scope.END_USER_FIELDS


def test_requests_share_a_salt_only_if_their_own_and_all_their_names_agree():
    scopes = [
        {},
        {"cache_salt": "ann"},
        {"user": "ann"},
        {"user": "bob"},
        {"user": "ann", "cache_salt": "shop"},
        {"user": "ann", "prompt_cache_key": "1"},
        {"safety_identifier": "ann"},
        {"safety_identifier": 0},
        {"prompt_cache_key": "\ud800"},
        {"metadata": {"user_id": "ann"}},
    ]
    assert len({salt_of(**scope) for scope in scopes}) == len(scopes)
    assert salt_of(user="ann") == salt_of(user="ann", safety_identifier="", cache_salt=None, seed=1)


@pytest.mark.parametrize(
    "body",
    [b'{"cache_salt": "a", "user": ""}', b'{"user": "ann", "cache_salt": 1}', b"[]", b"\xff{", b"[" * 10**5],
    ids=len,
)
def test_a_body_without_an_end_user_or_that_vllm_will_refuse_is_unchanged(body):
    assert scoped(body) == body
