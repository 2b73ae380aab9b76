"""Loading, draining and failing, each in a process of its own."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import openai
import pytest

from specfleet_api import metrics
from specfleet_api.policy import POLICY_ENV, Mode, Policy
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import CONTROL_TOKEN_ENV, EXIT_CANNOT_START, HOST_ENV
from tests.support.server import AUTH, ENV, FREE_PORTS, Server, greedy
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def assert_alive_but_refusing(server, reason):
    assert [server.http.get(path).status_code for path in ("/livez", "/metrics", "/health")] == [200, 200, 503]
    with pytest.raises(openai.InternalServerError, match=reason) as caught:
        server.complete(stream=True)
    assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "1")
    assert server.generation.Generate(greedy("a", 1)).code() == grpc.StatusCode.UNAVAILABLE
    assert not server.grpc_serving()


def cause_of_failed_start(*args, env=None):
    command = [sys.executable, "-m", "specfleet_cli", "serve", *FREE_PORTS, *args]
    result = subprocess.run(command, env=ENV | (env or {}), capture_output=True, text=True, timeout=120)
    assert result.returncode == EXIT_CANNOT_START, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")
    return result.stderr.splitlines()[-1]


def test_a_pod_loads_serves_and_drains(tmp_path, tiny):
    env = {POLICY_ENV: Policy(Mode.ADAPTIVE, 0, probe=True).to_json(), HOST_ENV: "127.0.0.2"}
    flags = ["--host=127.0.0.1", "--mode=fixed", "--k=2", f"--draft={tiny.draft}"]
    with Server(tmp_path, tiny.target, *flags, env=env, hold_load=True) as server:
        assert all("127.0.0.2:" in address for address in (server.url, server.grpc_address, server.control_address))
        assert_alive_but_refusing(server, "loading")
        assert server.metric(metrics.TRIALS) == server.metric(metrics.REQUEST_SUCCESS) == 0
        assert metrics.KV_USAGE not in {sample.name for sample in server.samples()}

        (tmp_path / "load").unlink()
        assert server.wait_ready().http.get("/health").status_code == 200
        policy = server.control.GetPolicy(pb.GetPolicyRequest(), metadata=AUTH)
        assert policy == pb.Policy(mode="adaptive", k=0, probe=True, lookup=True)
        expected = server.complete("Once", 500).choices[0].text

        with ThreadPoolExecutor() as pool, server.gate("linger"):
            whole = pool.submit(server.complete, "Once", 500)
            stream = server.complete("Once", 500, stream=True)
            replies = server.generation.Generate(greedy("Once", 500))
            eventually(lambda: server.metric(metrics.RUNNING) == 3)
            with server.gate("step"):
                server.process.terminate()
                eventually(lambda: "draining" in server.stderr)
                assert_alive_but_refusing(server, "shutting down")
        assert whole.result().choices[0].text == expected
        assert "".join(chunk.choices[0].text for chunk in stream) == expected
        assert "".join(reply.text for reply in replies) == expected
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_loading_exits_cleanly(tmp_path, tiny, number):
    with Server(tmp_path, tiny.target, hold_load=True) as server:
        server.process.send_signal(number)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.stderr


@pytest.mark.full
def test_a_second_signal_cuts_the_drain_short(tmp_path, tiny):
    with Server(tmp_path, tiny.target) as server, server.wait_ready().gate("step"), server.send_unread():
        server.wait_held()
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "draining" in server.stderr)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130


def test_a_failed_step_fails_open_requests_and_the_process(tmp_path, tiny):
    with Server(tmp_path, tiny.target) as server, ThreadPoolExecutor() as pool, server.wait_ready().gate("linger"):
        whole = pool.submit(server.complete, "Once", 2000)
        stream = server.complete("Once", 2000, stream=True)
        replies = server.generation.Generate(greedy("Once", 2000))
        eventually(lambda: server.metric(metrics.RUNNING) == 3)
        with server.gate("fail"):
            assert whole.exception().status_code == 503
            with pytest.raises(openai.APIError, match="engine has failed"):
                list(stream)
            with pytest.raises(grpc.RpcError, match="engine has failed"):
                list(replies)
            assert server.process.wait(60) == 1
        assert "the step broke" in server.stderr.splitlines()[-1]


def test_a_stuck_step_fails_liveness_until_it_ends_and_an_idle_engine_does_not(tmp_path, tiny):
    with Server(tmp_path, tiny.target, "--stuck-after=1") as server, ThreadPoolExecutor() as pool:
        server.wait_ready().complete()
        time.sleep(1.5)
        assert server.http.get("/livez").status_code == 200
        with server.gate("step"):
            held = pool.submit(server.complete)
            eventually(lambda: server.http.get("/livez").status_code == 503)
            for reply in (server.http.get("/health"), server.http.post("/v1/completions", json={"prompt": "a"})):
                assert reply.status_code == 503 and "in one step for over 1 s" in reply.text
        assert held.result().usage.completion_tokens == 16
        assert server.http.get("/livez").status_code == 200


@pytest.mark.full
@pytest.mark.parametrize("client_waits", [True, False])
def test_a_drain_gives_up_on_a_step_that_turns_out_stuck(tmp_path, tiny, client_waits):
    with Server(tmp_path, tiny.target, "--stuck-after=3") as server, server.wait_ready().gate("step"):
        with server.send_unread() as connection:
            server.wait_held()
            if not client_waits:
                server.abandon(connection.close)
            server.process.terminate()
            assert server.process.wait(30) == 1
        assert "a step has taken over 3 s" in server.stderr.splitlines()[-1]


def test_a_request_that_raises_fails_alone_over_http_and_grpc(tmp_path, tiny):
    with Server(tmp_path, tiny.target, f"--draft={tiny.draft}") as server, ExitStack() as lingering:
        poisoned = {"temperature": 1, "extra_body": {"top_k": 13}}
        expected = server.wait_ready().complete("Once", 100).choices[0].text
        lingering.enter_context(server.gate("linger"))
        doomed = server.complete("Once", 2000, stream=True, **poisoned)
        neighbour = server.complete("Once", 100, stream=True)
        with server.gate("poison"):
            lingering.close()
            with pytest.raises(openai.APIError, match="failed on this request"):
                list(doomed)
            with pytest.raises(openai.InternalServerError, match="failed on this request"):
                server.complete(**poisoned)
            message = greedy("Once", 8)
            message.sampling.temperature = 1
            message.sampling.top_k = 13
            with pytest.raises(grpc.RpcError, match="INTERNAL"):
                list(server.generation.Generate(message))
            assert "".join(chunk.choices[0].text for chunk in neighbour) == expected
        server.wait_idle()
        assert server.stderr.count("has failed") == 3 and "the draw broke" in server.stderr
        assert "KeyError" in server.stderr and "Once" not in server.stderr


def test_a_model_with_a_typo_is_named(tiny):
    assert f"{tiny.target}x" in cause_of_failed_start(f"{tiny.target}x")


@pytest.mark.parametrize(
    ("flag", "taken"), [("--port", "url"), ("--grpc-port", "grpc_address"), ("--control-port", "control_address")]
)
def test_a_port_that_another_server_holds_is_named(server, flag, taken):
    port = getattr(server, taken).rpartition(":")[2]
    cause = cause_of_failed_start(f"{flag}={port}", server.model, env={CONTROL_TOKEN_ENV: "t"})
    assert all(part in cause for part in (port, f"another {flag}", "in use"))


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        (["--control-port=0"], {}, CONTROL_TOKEN_ENV),
        (["--control-port=0"], {CONTROL_TOKEN_ENV: "\n"}, CONTROL_TOKEN_ENV),
        (["--k=9", "--max-k=8"], {}, "--max-k"),
        (["--kv-size=lots"], {}, "--kv-size"),
        ([], {POLICY_ENV: "{"}, POLICY_ENV),
    ],
)
def test_a_bad_setting_is_named(flags, env, named):
    assert named in cause_of_failed_start(*flags, "model", env=env)
