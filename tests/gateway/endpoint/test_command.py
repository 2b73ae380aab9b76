"""`specfleet endpoint` as a process, with the clients that people use."""

import json
import re
import signal
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest

from tests.support.endpoint_process import bundled, config_text, tenant
from tests.support.server import ENV
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.slow]

COMMAND = [sys.executable, "-m", "specfleet_cli", "endpoint", "--port=0", "--admin-port=0"]


def test_it_serves_real_clients_logs_no_key_and_drains_on_a_signal(server, tmp_path):
    config = tmp_path / "endpoint.yaml"
    config.write_text(config_text(bundled("chat", server), tenants=[tenant("a"), tenant("b", tokensPerMinute=1)]))
    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen([*COMMAND, f"--config={config}"], stdout=file, stderr=file, env=ENV)
    try:
        url = eventually(lambda: re.search(r"listening on (\S+)", log.read_text()), explain=log.read_text)[1]
        with httpx.Client(trust_env=False) as http:
            eventually(lambda: http.get(f"{url}/health").is_success)
        transport = anthropic.DefaultHttpxClient(trust_env=False)
        with anthropic.Anthropic(base_url=url, api_key="b-key", max_retries=0, http_client=transport) as limited:
            message = {"model": "chat", "max_tokens": 3, "messages": [{"role": "user", "content": "Once"}]}
            assert limited.messages.create(**message).usage.output_tokens
            with pytest.raises(anthropic.RateLimitError):
                limited.messages.create(**message)

        with server.openai.with_options(base_url=f"{url}/v1", api_key="a-key").copy(
            http_client=openai.DefaultHttpxClient(trust_env=False)
        ) as client:
            assert {model.id for model in client.models.list()} == {"chat", str(server.model)}
            with server.gate("slow"):
                body = {"model": "chat", "prompt": "Once", "max_tokens": 300, "extra_body": {"ignore_eos": True}}
                stream = client.completions.create(**body, stream=True)
                next(stream)
                process.send_signal(signal.SIGTERM)
                eventually(lambda: "draining" in log.read_text())
            assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.wait(60) == 0
    finally:
        process.kill()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [line["tenant"] for line in lines if line["message"] == "request"] == ["b", "a"]
    assert "-key" not in log.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [([], "No such file"), (["--resource=llm"], "NAMESPACE/NAME"), (["--tls-cert=tls.crt"], "both --tls-cert")],
)
def test_a_bad_start_ends_in_one_line(tmp_path, flags, words):
    ended = subprocess.run([*COMMAND, f"--config={tmp_path}/none", *flags], capture_output=True, text=True, env=ENV)
    assert ended.returncode == 78
    (line,) = ended.stderr.splitlines()
    assert words in line
