"""The check of the target, on real vLLM."""

import json
import subprocess

import httpx
import pytest

from specfleet_api import metrics
from specfleet_api.policy import POLICY_ENV, WORST_BITS_PER_BYTE, Policy
from specfleet_operator.runtimes.pages import parse_vllm
from specfleet_operator.runtimes.prometheus import read_samples
from tests.plugin.server_checks import FLAGS, KEY, TOKEN, VARIABLES, serving
from tests.support import vllm
from tests.support.reference_score import reference_score
from tests.support.rollout_models import make_rollout_models
from tests.support.tiny_models import save_model
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.slow, pytest.mark.vllm]

TRACES = (metrics.PROMPT_TOKENS, metrics.GENERATION_TOKENS, metrics.REQUEST_SUCCESS, metrics.PREFIX_QUERIES)
BODY = {"prompt": "Once", "max_tokens": 4}


def command(model, *flags):
    return [vllm.python(), "-m", "specfleet_vllm", model, *FLAGS, *flags]


def when_withheld(client, server, log):
    def reading():
        assert server.poll() is None, log.read_text()
        try:
            found = parse_vllm(client.get("/metrics").text)
        except httpx.TransportError:
            return None
        return found if found.withheld else None

    return eventually(reading, timeout_s=500, explain=log.read_text, pause_s=1)


@pytest.fixture
def start(tmp_path):
    """Starts a server whose limit is 4, and returns a client and its reading once it withholds service."""
    servers = []

    def start(*arguments):
        variables = vllm.variables(**VARIABLES, **{POLICY_ENV: Policy(k=2, max_bits_per_byte=4).to_json()})
        with (tmp_path / "log").open("w") as log:
            servers.append(subprocess.Popen(command(*arguments), env=variables, stdout=log, stderr=log))
        return client, when_withheld(client, servers[-1], tmp_path / "log")

    with httpx.Client(base_url="http://127.0.0.1:8000", timeout=None) as client:
        yield start
    for server in servers:
        server.terminate()
        assert server.wait() == 0


def set_limit(client, limit):
    policy = Policy(k=2, max_bits_per_byte=limit).to_json()
    assert client.put("/specfleet/policy", headers=TOKEN, content=policy).status_code == 204


def test_a_model_above_its_limit_serves_only_once_that_is_raised(start, tmp_path):
    model = save_model(tmp_path / "model", head_dim=32)
    draft = json.dumps({"model": model, "num_speculative_tokens": 2})
    client, reading = start(model, f"--speculative-config={draft}", "--max-num-batched-tokens=64", "--max-num-seqs=4")
    assert reading.bits_per_byte == pytest.approx(reference_score(model), rel=1e-4)
    assert (reading.work.trials, reading.work.decode_s, reading.traffic.failed) == (0, 0, 0)
    assert not any(sample.value for sample in read_samples(client.get("/metrics").text) if sample.name in TRACES)
    assert [client.get(path).status_code for path in ("/livez", "/health")] == [200, 503]
    refusal = client.post("/v1/completions", headers=KEY, json=BODY)
    assert (refusal.status_code, "above its limit of 4.00" in refusal.text) == (503, True)

    for limit in (reading.bits_per_byte + 0.01, 1):
        set_limit(client, limit)
        assert client.get("/health").is_success
        assert client.post("/v1/completions", headers=KEY, json=BODY).is_success
    reading = parse_vllm(client.get("/metrics").text)
    assert (reading.withheld, reading.traffic.finished, reading.traffic.tokens) == (False, 2, 8)


def test_nan_is_the_worst_score_in_a_short_context_too(start, tmp_path):
    client, reading = start(make_rollout_models(tmp_path).not_a_number, "--max-model-len=64")
    assert reading.bits_per_byte == WORST_BITS_PER_BYTE
    set_limit(client, 0)
    assert client.get("/health").is_success


def test_an_embedding_model_has_no_score_and_serves(tmp_path):
    arguments = command(save_model(tmp_path / "model", head_dim=32), "--runner=pooling")
    variables = vllm.variables(**{POLICY_ENV: Policy(max_bits_per_byte=1).to_json()})
    with serving(arguments, variables, tmp_path / "log") as (client, _):
        assert client.post("/v1/embeddings", headers=KEY, json={"input": "Once"}).is_success
        reading = parse_vllm(client.get("/metrics").text)
    assert (reading.bits_per_byte, reading.withheld) == (None, False)
