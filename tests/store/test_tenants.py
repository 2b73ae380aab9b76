"""The gateway token, which an operator and pods of different releases must derive alike."""

import pytest

from specfleet_store.tenants import gateway_token


@pytest.mark.parametrize("saved", ["token", "token\n", "\ufeff token \r\n"])
def test_the_gateway_token_is_the_same_however_the_secret_was_saved(saved):
    # printf 'specfleet gateway token' | openssl dgst -sha256 -hmac token
    assert gateway_token(saved) == "f53a6050af0b177848b5e43a96f993fdf0e7a82225f422b31dde18e7ac3e75ca"
