"""LoRA adapters on a running server, and through a gateway."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import grpc
import openai
import pytest
from prometheus_client import CollectorRegistry

from specfleet_api import metrics
from specfleet_api.adapters import ADAPTERS_ENV, AdapterChoice, to_json
from specfleet_api.generation import Request, Sampling
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import EXIT_CANNOT_START, EngineSettings
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.metrics import RequestMetrics
from specfleet_gateway.generator import UnknownModel
from tests.support import hub
from tests.support.adapters import peft_greedy, save_adapter
from tests.support.engine import build
from tests.support.front_end import until
from tests.support.gateway import busy, engines, folder_in, gateway
from tests.support.server import AUTH, Server
from tests.support.waiting import eventually

PROMPT = list(range(40, 50))
TOKENS = 40


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny):
    return [save_adapter(tmp_path_factory.mktemp("adapter"), tiny.target, seed) for seed in range(2)]


@pytest.fixture(scope="module")
def expected(tiny, folders):
    return {folder: peft_greedy(tiny.target, folder, [PROMPT], TOKENS)[0] for folder in (None, *folders)}


def listed(**sources):
    return [{"name": name, "model": source} for name, source in sources.items()]


def set_adapters(server, **sources):
    server.control.SetAdapters(pb.Adapters(adapters=listed(**sources)), metadata=AUTH)


def states(server):
    labels = [sample.labels for sample in server.samples() if sample.name == metrics.ADAPTER]
    return {(each["name"], each["model"], each["state"]): each["error"] for each in labels}


def wait_for(server, *wanted):
    eventually(lambda: states(server).keys() == set(wanted), explain=lambda: states(server))


def generate(server, model):
    sampling = pb.Sampling(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    return server.generation.Generate(pb.GenerateRequest(model=model, tokens={"ids": PROMPT}, sampling=sampling))


def tokens(replies):
    return tuple(token for reply in replies for token in reply.token_ids)


def status_of(server, model):
    return server.http.post("/v1/completions", json={"model": model, "prompt": "Hi", "max_tokens": 1}).status_code


@pytest.mark.slow
def test_adapters_are_added_replaced_and_removed_while_replies_run(tmp_path, tiny, folders, expected):
    first, second = folders
    broken = str(shutil.copytree(first, tmp_path / "broken"))
    Path(broken, "adapter_model.safetensors").unlink()
    with hub.Hub(second) as remote:
        env = remote.environment(tmp_path / "cache") | {ADAPTERS_ENV: json.dumps(listed(outdated=first))}
        with Server(tmp_path, tiny.target, f"--draft={tiny.draft}", "--alias=chat", env=env, hold_load=True) as server:
            set_adapters(server, sql=first, broken=broken, chat=first)  # The model has yet to load.
            (tmp_path / "load").unlink()
            server.wait_ready()
            assert "has no adapter_model.safetensors" in states(server)["broken", broken, "failed"]
            assert "names the base model" in states(server)["chat", first, "failed"]
            assert [status_of(server, name) for name in ("sql", "broken", "outdated")] == [200, 404, 404]
            assert tokens(generate(server, "chat")) == expected[None]
            cards = {card.id: card.parent for card in server.openai.models.list()}
            assert cards == {tiny.target: None, "chat": None, "sql": tiny.target}

            with server.gate("linger"):
                running = generate(server, "sql")
                begun = next(running)
                set_adapters(server, sql=hub.MODEL)
                wait_for(server, ("sql", hub.MODEL, "loaded"))
                replaced = generate(server, "sql")
                also_begun = next(replaced)
                set_adapters(server)
                with pytest.raises(openai.NotFoundError):
                    server.openai.completions.create(model="sql", prompt="Hi")
            assert (tokens([begun, *running]), tokens([also_begun, *replaced])) == (expected[first], expected[second])
            assert len({begun.fingerprint, also_begun.fingerprint, next(generate(server, "")).fingerprint}) == 3
            assert sorted(remote.sent) == ["adapter_config.json", "adapter_model.safetensors"]

            set_adapters(server, sql=first)
            wait_for(server, ("sql", first, "loaded"))
            set_adapters(server, sql=broken)
            wait_for(server, ("sql", first, "loaded"), ("sql", broken, "failed"))
            reply = server.openai.completions.create(model="sql", prompt="Hi", max_tokens=1)
            assert (reply.model, reply.system_fingerprint) == ("sql", begun.fingerprint)
            shutil.copy(Path(second, "adapter_model.safetensors"), broken)
            wait_for(server, ("sql", broken, "loaded"))
            assert tokens(generate(server, "sql")) == expected[second]

            with pytest.raises(grpc.RpcError) as refusal:
                server.control.SetAdapters(pb.Adapters())
            assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
            assert "Traceback" not in server.stderr


@pytest.mark.slow
@pytest.mark.full
def test_a_replica_is_not_ready_until_its_adapters_are_and_answers_503_for_a_later_one(
    tmp_path, tiny, folders, monkeypatch
):
    monkeypatch.setattr(hub, "WEIGHTS", "adapter_model.safetensors")  # The hub holds this file back.
    with hub.Hub(folders[0]) as remote:
        env = remote.environment(tmp_path / "cache") | {ADAPTERS_ENV: json.dumps(listed(sql=hub.MODEL))}
        with Server(tmp_path, tiny.target, env=env) as server:
            eventually(lambda: "adapter_model.safetensors" in remote.sent)
            assert (server.http.get("/health").status_code, status_of(server, "sql")) == (503, 503)
            set_adapters(server)
            server.wait_ready()
            set_adapters(server, sql=hub.MODEL)
            assert (status_of(server, ""), status_of(server, "sql")) == (200, 503)
            remote.flowing.set()
            eventually(lambda: status_of(server, "sql") == 200)


@pytest.mark.slow
@pytest.mark.full
def test_a_reply_through_the_gateway_outlives_its_replica_and_skips_those_with_other_weights(
    tmp_path, tiny, folders, expected
):
    first, second = folders
    with engines(tmp_path, 3, tiny.target, f"--adapter=sql={first}") as servers:
        for server in servers:
            server.wait_ready()
        with gateway(tmp_path, servers) as front:
            assert [card.id for card in front.openai.models.list()] == [tiny.target, "sql"]
            with servers[0].gate("linger"), servers[1].gate("linger"), servers[2].gate("linger"):
                running = generate(front, "sql")
                begun = next(running)
                dying = busy(servers)
                changed, heir = (server for server in servers if server is not dying)
                set_adapters(changed, sql=second, legal=second)
                eventually(lambda: status_of(front, "legal") == 200 and ("sql", second, "loaded") in states(changed))
                dying.process.kill()
                eventually(lambda: heir.metric(metrics.WAITING))
            assert tokens([begun, *running]) == expected[first]
            assert [tokens(generate(front, "legal")) for _ in range(3)] == [expected[second]] * 3
            assert status_of(front, "other") == 404


@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("in_flag", [True, False], ids=["in a flag", "required in the list"])
def test_a_bad_adapter_that_the_server_must_have_fails_the_start(tmp_path, tiny, in_flag):
    flags = [f"--adapter=sql={tiny.draft}"] if in_flag else []
    env = {} if in_flag else {ADAPTERS_ENV: to_json([AdapterChoice("sql", tiny.draft)], required={"sql"})}
    with Server(tmp_path, tiny.target, *flags, env=env) as server:
        assert server.process.wait() == EXIT_CANNOT_START
        assert server.stderr.splitlines()[-1].endswith("has no adapter_config.json, so it is no PEFT adapter")


@pytest.mark.slow
@pytest.mark.full
def test_a_worker_needs_its_leaders_room_for_adapters_and_not_their_files(tmp_path, tiny, folders, expected):
    nodes = ["--tensor-parallel=2", "--nodes=2"]
    with Server(tmp_path, tiny.target, *nodes, "--rank-port=0", f"--adapter=sql={folders[0]}") as leader:
        port = leader._wait_for("stderr", r"to join on port (\d+)")[1]

        @contextmanager
        def worker(*flags):
            joining = ["--leader=127.0.0.1", f"--rank-port={port}"]
            node = Server(folder_in(tmp_path), tiny.target, *nodes, *joining, *flags)
            try:
                yield node
            finally:
                node.process.kill()
                node.process.wait()

        with worker() as refused:
            refused._wait_for("stderr", "--adapter-slots is None on the worker and 4 on the leader")
        with worker("--adapter-slots=4"):
            assert tokens(generate(leader.wait_ready(), "sql")) == expected[folders[0]]


async def test_a_request_that_waits_for_its_client_goes_on_with_an_adapter_that_has_gone(tiny, folders, expected):
    engine = build(tiny.target, adapters={"sql": folders[0]}, kv_size="8Mi")
    settings = EngineSettings(tiny.target, adapter_slots=1)
    generator = EngineGenerator(settings, lambda: engine, RequestMetrics(CollectorRegistry(), "m"), buffer_bytes=2000)
    generator.start()
    await generator.loaded
    request = Request("a", tuple(PROMPT), Sampling(0, max_tokens=TOKENS, ignore_eos=True), model="sql")
    try:
        async with generator.generate(request) as chunks:
            await until(lambda: not engine.busy)
            engine.adapters.offer("sql", None)
            assert tokens([chunk async for chunk in chunks]) == expected[folders[0]]
        with pytest.raises(UnknownModel):
            async with generator.generate(request):
                pass
    finally:
        await generator.drain()
