"""How the tokens in the Secret are read."""

import base64
from types import SimpleNamespace

import pytest

from specfleet_operator.alerts.tokens import EVERYWHERE, AlertTokens


def tokens_in(data):
    async def get(*_):
        return {"data": {key: base64.b64encode(value) for key, value in data.items()}}

    return AlertTokens(SimpleNamespace(get=get), "system", "alerts", max_age_s=-1)


@pytest.mark.parametrize(
    "saved", [b"secret", b"secret\n", b"\xef\xbb\xbfsecret\r\n"], ids=["bare", "LF", "BOM and CRLF"]
)
async def test_a_token_works_however_its_file_was_saved(saved):
    assert await tokens_in({"token": saved}).scopes("Bearer secret") == {EVERYWHERE}


async def test_a_token_that_is_empty_or_not_text_matches_nothing_and_spoils_no_other():
    tokens = tokens_in({"token": b"\xff\xfe", "namespace.empty": b"\xef\xbb\xbf\r\n", "namespace.team": b"secret"})
    for header in ("", "Bearer ", "Bearer ??", "Bearer \ufffd\ufffd"):
        assert await tokens.scopes(header) == set()
    assert await tokens.scopes("Bearer secret") == {"team"}
