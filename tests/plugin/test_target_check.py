"""The score's definition, the hold and the count of failures. test_vllm_check.py has them on real vLLM."""

import contextlib
import hashlib
import json
import math
from types import SimpleNamespace

import httpx
import pytest
from starlette.responses import Response, StreamingResponse

from specfleet_api.policy import WORST_BITS_PER_BYTE
from specfleet_api.policy import Policy as OperatorPolicy
from specfleet_store.bits_per_byte import TokenizedText
from specfleet_store.check_text import PASSAGES
from specfleet_vllm.access import Secrets
from specfleet_vllm.drain import Drain
from specfleet_vllm.middleware import Middleware, ServerState
from specfleet_vllm.policy import Policy
from specfleet_vllm.target_check import TargetCheck, Unscorable

BOS = 1000
EOS = 1001
VLLM_APP = SimpleNamespace(state=SimpleNamespace(engine_client=None))


def by_bytes(before=(), after=(), keep=lambda byte: True):
    def encode(text, special):
        tokens = list(filter(keep, text.encode()))
        return [*before, *tokens, *after] if special else tokens

    return TokenizedText(encode, decode=lambda tokens: bytes(tokens).decode())


def test_the_text_is_that_which_running_pods_were_scored_on():
    assert hashlib.sha256("\0".join(PASSAGES).encode()).hexdigest()[:16] == "84115a502be9bdf9"


@pytest.mark.parametrize("max_model_len", [4, 5, 64, 4096])
@pytest.mark.parametrize(("before", "after"), [([], []), ([BOS], []), ([BOS], [EOS]), ([], [EOS])])
def test_any_context_scores_each_token_once(max_model_len, before, after):
    windows = by_bytes(before, after).windows(max_model_len)
    assert all(len(window.tokens) < max_model_len and window.tokens[: len(before)] == before for window in windows)
    scored = [token for window in windows for token in window.tokens[window.first_scored :]]
    assert bytes(scored) == b"".join(passage.encode()[1:] for passage in PASSAGES)


def test_a_context_that_predicts_nothing_gives_no_score():
    assert by_bytes().windows(2) is None


@pytest.mark.parametrize("nats", [math.nan, math.inf, 1e30])
def test_no_score_is_above_the_worst(nats):
    assert by_bytes().score(nats) == WORST_BITS_PER_BYTE


def test_a_tokenizer_gains_nothing_by_dropping_the_text():
    assert by_bytes().score(0) == 0
    assert by_bytes(keep=lambda byte: False).score(0) == 8


def test_the_operators_limit_is_read():
    assert Policy.from_json(OperatorPolicy(max_bits_per_byte=1.5).to_json()).max_bits_per_byte == 1.5
    for bad in ("-1", '"2"', "true", "NaN", "Infinity"):
        for kind in (Policy, OperatorPolicy):
            with pytest.raises(ValueError, match="max_bits_per_byte must be a number"):
                kind.from_json(f'{{"mode": "fixed", "k": 1, "max_bits_per_byte": {bad}}}')


def client_of(app, check=None):
    state = ServerState(Secrets("key"), Secrets("token"), Drain(print), print, check=check)
    return httpx.AsyncClient(transport=httpx.ASGITransport(Middleware(app, state)), base_url="http://pod"), state


@pytest.mark.parametrize(
    ("result", "score", "status"),
    [(2, 2, 200), (2.1, 2.1, 503), (Unscorable("it pools"), None, 200), (KeyError(), WORST_BITS_PER_BYTE, 503)],
)
async def test_nothing_is_served_before_the_score_or_above_the_limit(result, score, status):
    async def score_engine(engine):
        if isinstance(result, Exception):
            raise result
        return result

    async def statuses():
        routes = ("GET /health", "GET /v1/models", "POST /v1/completions", "GET /livez", "GET /metrics")
        return [(await client.request(*route.split())).status_code for route in routes]

    check = TargetCheck(2, score_engine)
    client, _ = client_of(Response(), check)
    check.set_limit(0)
    check.set_limit(2)
    assert await statuses() == [503, 503, 503, 200, 200]
    await check.run(VLLM_APP)
    assert (check.bits_per_byte, check.withheld) == (score, status == 503)
    assert await statuses() == [status, status, status, 200, 200]
    for limit in (0, 0.1):
        check.set_limit(limit)
        assert await statuses() == [200] * 5


def stream(*events):
    return StreamingResponse(iter(events))


def error_event(code):
    return f"data: {json.dumps({'error': {'message': 'no', 'param': None, 'code': code}})}\n\n"


async def crash(scope, receive, send):
    raise RuntimeError


@pytest.mark.parametrize(
    ("app", "failed"),
    [
        *[(Response(status_code=status), int(status == 500)) for status in (200, 400, 500, 503)],
        (stream("data: {}\n\n", error_event(500), error_event(500)), 1),
        (stream(error_event(400)), 0),
        (stream("event: error\ndata: {}\n\n"), 1),
        (stream(f"data: {json.dumps({'text': error_event(500)})}\n\n"), 0),
        (crash, 1),
    ],
)
async def test_only_the_servers_own_errors_count_as_failures(app, failed):
    client, state = client_of(app)
    with contextlib.suppress(RuntimeError):
        await client.post("/v1/completions", json={})
    assert state.failed.total == failed
