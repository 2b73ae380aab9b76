"""The file that an endpoint serves from."""

import hashlib
import re

import pytest

from specfleet_api.endpoint_config import ConfigError, key_digest, parse_config
from tests.support.paths import ROOT

(EXAMPLE,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/concepts/endpoint.md").read_text(), re.S)
DIGEST = key_digest("key")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manual_s_example_reads_the_same_however_it_is_saved(encoding):
    config = parse_config(EXAMPLE.replace("\n", "\r\n").encode(encoding))
    assert config == parse_config(config.to_text().encode()) == parse_config(EXAMPLE.encode())
    assert config.tenants[0].tokens_per_minute == 200_000
    assert config.deployments[0].gateway_token not in repr(config)


def test_a_key_s_digest_is_that_of_sha256sum_without_what_a_file_adds():
    assert key_digest("\ufeffkey\r\n") == hashlib.sha256(b"key").hexdigest()
    config = parse_config(f"{{deployments: [], tenants: [{{name: a, keyDigests: [{DIGEST.upper()}]}}]}}".encode())
    assert config.tenants[0].key_digests == (DIGEST,)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "a mapping with the key deployments"),
        ("deployments: []\npeerToken: 'secret", "not valid YAML at line 2"),
        ("deployments: []\ntenants: []\ntenants: []", "tenants is given twice, at line 3"),
        ("deployments: [{name: a}, {name: a}]", "two deployments are named a"),
        ("deployments: [{name: a, engines: [localhost]}]", r"deployments\[0\].engines: it takes HOST:PORT"),
        ("deployments: [{name: a, gatewayToken: sécret}]", r"deployments\[0\].gatewayToken"),
        ("deployments: []\ntenants: [{name: a, keyDigests: [secret]}]", r"keyDigests\[0\]: must be a key's SHA-256"),
        ("deployments: []\ntenants: [{name: a, tokenPerMinute: 1}]", "tokenPerMinute"),
        (f"deployments: []\ntenants: [{{name: a, keyDigests: [{key_digest('')}]}}]", "an empty key"),
        (
            f"deployments: []\ntenants: [{{name: a, keyDigests: [{DIGEST}]}}, {{name: b, keyDigests: [{DIGEST}]}}]",
            "a and b have the same key",
        ),
        ("deployments: []\nallowAnonymous: true\ntenants: [{name: a}]", "without tenants"),
        ("deployments: []\nspillover: [{url: 'https://me:secret@localhost'}]", "no user"),
        ("deployments: []\nspillover: [{url: 'https://localhost/v1/'}]", "/v1"),
        ("deployments: []\npeers: ['127.0.0.1:9090']", "need a peerToken"),
    ],
)
def test_a_bad_file_names_its_fault_and_no_secret(text, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        parse_config(text.encode())
    assert "cret" not in str(refusal.value)


def test_json_may_be_indented_with_tabs_and_may_not_repeat_a_key():
    assert parse_config(b'{\n\t"deployments": [\n\t\t{"name": "a"}\n\t]\n}').deployments[0].name == "a"
    with pytest.raises(ConfigError, match="tenants is given twice"):
        parse_config(b'{"deployments": [], "tenants": [{"name": "a"}], "tenants": []}')


@pytest.mark.parametrize("value", ["!!bool x", "!!timestamp x", "!!int ''", "!!float x", "!!binary é"])
def test_a_value_that_does_not_fit_its_yaml_tag_is_refused(value):
    with pytest.raises(ConfigError, match="YAML"):
        parse_config(f"deployments: {value}".encode())
