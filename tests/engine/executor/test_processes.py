"""`specfleet serve` on several ranks: how they join, fail and stop."""

import asyncio
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import psutil
import pytest
from prometheus_client import CollectorRegistry

from specfleet_api import metrics
from specfleet_api.generation import Request, Unavailable
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import CONTROL_TOKEN_ENV, EXIT_CANNOT_START, EngineSettings
from specfleet_cli.cluster.ports import free_ports
from specfleet_engine.core.build import load_engine
from specfleet_engine.distributed.channel import RankChannel, Rendezvous, encode
from specfleet_engine.executor.leader import Leader
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.main import fail_if_stuck
from specfleet_engine.server.metrics import RequestMetrics
from specfleet_store.drafts import CARD
from tests.support.engine import MIXED, build, fixed, run, solo
from tests.support.server import AUTH, ENV, FREE_PORTS, TOKEN, Server, eventually
from tests.support.swaps import acceptance_of, change, idle_swap, in_mid_reply, learned, outcome

pytestmark = pytest.mark.slow

ONE_PLACE = ["--device=cpu", "--dtype=float32", "--kv-size=16Mi"]
TWO_NODES = ["--tensor-parallel=2", "--nodes=2"]


@contextmanager
def serve(model, *flags, token=TOKEN, cwd=None):
    command = [sys.executable, "-m", "specfleet_cli", "serve", *ONE_PLACE, *flags, "--", model]
    env = ENV | {CONTROL_TOKEN_ENV: token}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, cwd=cwd) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    log = process.communicate(timeout=120)[1]
    return process.returncode, log.splitlines()[-1]


def join(leader):
    port = leader._wait_for("stderr", r"to join on port (\d+)")[1]
    return ["--leader=127.0.0.1", f"--rank-port={port}"]


def test_a_dead_rank_fails_the_requests_and_ends_the_others(tmp_path, tiny):
    with Server(tmp_path, tiny.target, "--tensor-parallel=4", "--backend=reference") as server:
        server.wait_ready()
        workers = psutil.Process(server.process.pid).children()
        assert len(workers) == 3 and server.complete().usage.completion_tokens == 16
        with server.gate("step"), ThreadPoolExecutor() as pool:  # as if the step were stuck in an exchange
            reply = pool.submit(server.complete)
            server.wait_held()
            workers[1].kill()
            with pytest.raises(openai.InternalServerError, match="the engine has failed"):
                reply.result()
            assert server.process.wait(60) == 1
        assert re.fullmatch(r"error: rank \d on 127.0.0.1 has gone", server.stderr.splitlines()[-1])
        assert not psutil.wait_procs(workers, timeout=60)[1]


@pytest.mark.full
def test_only_the_right_worker_joins_and_its_stop_drains_the_replica(tmp_path, tiny):
    with Server(tmp_path, tiny.target, *TWO_NODES, "--rank-port=0") as leader:
        flags = [*TWO_NODES, *join(leader)]
        with socket.create_connection(("127.0.0.1", int(flags[-1].partition("=")[2]))) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with serve(tiny.target, *flags, token="wrong") as one, serve(tiny.target, *flags, "--kv-dtype=fp8") as other:
            assert ending(one) == (EXIT_CANNOT_START, f"error: the leader at 127.0.0.1 has another {CONTROL_TOKEN_ENV}")
            assert "--kv-dtype is fp8 on the worker and auto on the leader" in ending(other)[1]
        assert leader.http.get("/health").status_code == 503

        with serve(tiny.target, *flags) as worker, ThreadPoolExecutor() as pool:
            expected = leader.wait_ready().complete().choices[0].text
            with leader.gate("step"):
                held = pool.submit(leader.complete)
                leader.wait_held()
                worker.send_signal(signal.SIGTERM)
                eventually(lambda: leader.http.get("/health").status_code == 503)
                assert leader.http.get("/v1/models").status_code == 200  # it is still routed to
            assert held.result().choices[0].text == expected
            assert (leader.process.wait(120), worker.wait(60)) == (0, 0)


@pytest.mark.full
def test_a_replica_on_two_nodes_takes_a_draft_and_its_worker_ends_when_the_leader_dies(tmp_path, tiny):
    with (
        Server(tmp_path, tiny.target, *TWO_NODES, "--rank-port=0") as leader,
        serve(tiny.target, *TWO_NODES, *join(leader)) as worker,
    ):
        expected = leader.wait_ready().complete().choices[0].text
        leader.control.SetDraft(pb.DraftChoice(model=tiny.draft), metadata=AUTH)
        (draft,) = eventually(lambda: [sample.labels for sample in leader.samples() if sample.name == metrics.DRAFT])
        assert draft["model"] == tiny.draft and draft["learned"] == ""
        assert leader.complete().choices[0].text == expected
        leader.process.kill()
        assert ending(worker) == (1, "error: the leader has gone")


@pytest.mark.full
def test_a_worker_follows_its_leaders_draft_and_a_swap_that_fails_on_it_changes_no_rank(tmp_path, tiny, monkeypatch):
    """The store's path is relative, so each node has its own."""
    ours = tmp_path / "first/store"
    theirs = tmp_path / "second/store"
    perfect = learned(ours, tiny.target, 1)
    learned(theirs, tiny.target, 1)
    monkeypatch.chdir(ours.parent)
    monkeypatch.setitem(ENV, "TMPDIR", str(theirs.parent))
    expected = solo(build(tiny.target, kv_size="8Mi"), MIXED)
    place = {"device": "cpu", "dtype": "float32", "kv_size": "16Mi", "threads": 1}
    settings = EngineSettings(tiny.target, draft=tiny.draft, tensor_parallel=2, nodes=2, **place)
    stale = [f"--draft={tiny.useless_draft}", "--draft-quantization=none"]
    with (
        closing(Leader(settings, Rendezvous(key=TOKEN.encode()))) as leader,
        serve(tiny.target, *TWO_NODES, *stale, "--leader=127.0.0.1", f"--rank-port={leader.port}", cwd=theirs.parent),
    ):
        engine = load_engine(settings, leader=leader)
        assert 0.5 < acceptance_of(engine) < 1
        with idle_swap(engine, settings.draft_choice, store_location="store") as swap:
            turns = [perfect, settings.draft_choice, perfect]
            assert run(engine, MIXED, fixed(3), in_mid_reply(swap, turns)) == expected

            other = learned(ours, tiny.draft, 2)
            assert re.search(r"has no learned draft .* \(rank 1 on", change(swap, other))
            learned(theirs, tiny.target, 2)
            assert "the draft's weights on rank 1 are not the leader's" in change(swap, other)
            learned(theirs, tiny.useless_draft, 2)
            assert "the draft's layers is 2 on the leader and 1 on rank 1" in change(swap, other)
            learned(theirs, tiny.draft, 2)
            os.truncate(theirs / "drafts" / other.learned / "model.safetensors", 9000)
            assert re.search(r"model.safetensors.* \(rank 1 on", change(swap, other))
            assert swap.current == perfect and acceptance_of(engine) == 1
            assert len(engine.draft_loader.shards.loaded) == 1

            learned(theirs, tiny.draft, 2)
            assert not change(swap, other)
            card = theirs / "drafts" / perfect.learned / CARD
            assert not change(swap, perfect) and not change(swap, other)
            card.unlink()
            os.mkfifo(card)
            swap.request(perfect)
            with card.open("w") as pipe:  # The worker is reading it now, and waits until it is closed.
                assert run(engine, MIXED, fixed(3)) == expected and swap.current == other
                pipe.write("{}")
            assert not outcome(swap) and acceptance_of(engine) == 1

            assert len(list(theirs.parent.glob("specfleet-draft-*"))) == 2
            engine.draft_loader.forget_learned(but=perfect.learned)
            engine.draft_loader.release_standby()
            assert len(list(theirs.parent.glob("specfleet-draft-*"))) == 1


@pytest.mark.parametrize(
    ("other_weights", "cause"),
    [(False, r"model has no model.safetensors.*\(rank 1 on "), (True, "the target's weights on rank 1 are not the")],
)
@pytest.mark.full
def test_what_stops_a_worker_from_loading_is_the_leaders_last_line(tmp_path, tiny, other_weights, cause):
    flags = [*TWO_NODES, f"--rank-port={free_ports(1)[0]}"]
    for node in ("first", "second"):
        shutil.copytree(tiny.target, tmp_path / node / "model")
    (tmp_path / "second/model/model.safetensors").unlink()
    if other_weights:
        shutil.copy(f"{tiny.draft}/model.safetensors", tmp_path / "second/model")
    with (
        serve("model", *flags, "--leader=127.0.0.1", cwd=tmp_path / "second"),
        serve("model", *flags, *FREE_PORTS, cwd=tmp_path / "first") as leader,
    ):
        status, line = ending(leader)
    assert status == EXIT_CANNOT_START and re.match(f"error: {cause}", line)


async def test_a_step_that_never_ends_fails_its_requests(tiny):
    settings = EngineSettings(tiny.target)
    never = threading.Event()
    engine = build(tiny.target, kv_size="8Mi")
    engine.step = lambda: never.wait() and []
    generator = EngineGenerator(settings, lambda: engine, RequestMetrics(CollectorRegistry(), "model"))
    generator.start()
    await generator.loaded
    watchdog = asyncio.create_task(fail_if_stuck(generator, 0.2))
    with pytest.raises(Unavailable, match="has failed"):
        async with generator.generate(Request("a", "Once")):
            pass
    await watchdog
    assert "a step has taken over 0.2 s" in str(generator.exited.result())


@pytest.mark.parametrize(
    ("flags", "token", "message"),
    [
        (["--tensor-parallel=3", "--nodes=2"], TOKEN, "--tensor-parallel 3 must be a multiple of --nodes 2"),
        (["--leader=127.0.0.1"], TOKEN, "--leader needs the leader's own --nodes"),
        ([*TWO_NODES, "--leader=127.0.0.1:9002"], TOKEN, "--leader takes a bare address"),
        (TWO_NODES, "", f"--nodes needs a token; set {CONTROL_TOKEN_ENV}"),
    ],
)
def test_flags_that_cannot_work_are_named(tiny, flags, token, message):
    with serve(tiny.target, *FREE_PORTS, *flags, token=token) as process:
        status, line = ending(process)
    assert status == EXIT_CANNOT_START and message in line


def test_a_message_cannot_name_a_function():
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = RankChannel(socket.create_connection(server.getsockname()))
        receiver = RankChannel(server.accept()[0])
    sender.send(encode(print))
    with pytest.raises(pickle.UnpicklingError, match=r"builtins\.print"):
        receiver.receive()
    sender.close()
    receiver.close()
