"""Which replies an engine captures, and what a sample holds."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import torch
from prometheus_client import CollectorRegistry

from specfleet_api import metrics
from specfleet_api.generation import Request, RequestFailed, Sampling
from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_api.settings import CaptureSettings, DraftQuantization, EngineSettings
from specfleet_engine.learning.examples import cut
from specfleet_engine.learning.model import Draft, open_trainable
from specfleet_engine.learning.scoring import score
from specfleet_engine.server.async_engine import EngineGenerator
from specfleet_engine.server.capture import Capture
from specfleet_engine.server.metrics import RequestMetrics
from specfleet_store.samples import Sample, sample_files
from specfleet_store.store import open_store
from specfleet_store.tenants import Tenant
from tests.support.adapters import save_adapter
from tests.support.engine import MIXED, build, fixed, oracle_logits, solo
from tests.support.front_end import serving, until
from tests.support.gateway import Beside, gateway, logged
from tests.support.head_training import Medusa, save_target
from tests.support.server import Server, greedy
from tests.support.waiting import eventually

PROMPT = (5, 6, 7)
SECRET = "xyzzy-plugh"


def read_samples(location):
    store = open_store(str(location))
    return [json.loads(line) for file in sample_files(store) for line in store.read(file.key).splitlines()[1:]]


def request_for(tokens, name="a", **sampling):
    return Request(name, PROMPT, Sampling(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True} | sampling))


async def reply_to(generator, request):
    async with generator.generate(request) as chunks:
        return [token async for chunk in chunks for token in chunk.token_ids]


@pytest.fixture(scope="module")
def engine(tiny):
    engine = build(tiny.target, tiny.draft, kv_size="8Mi", max_model_len=400)
    engine.set_policy(fixed(4))
    return engine


@asynccontextmanager
async def capturing(engine, folder, ratio=1.0, registry=None, **options):
    """Yields a generator. Its samples have been written by the end."""
    capture = Capture(CaptureSettings(str(folder), ratio), "model")
    registry = registry or CollectorRegistry()
    registry.register(capture)
    request_metrics = RequestMetrics(registry, "model")
    generator = EngineGenerator(EngineSettings("model"), lambda: engine, request_metrics, capture=capture, **options)
    generator.start()
    await generator.loaded
    try:
        yield generator
    finally:
        await generator.drain()
        capture.close()


def assert_has_the_targets_top_tokens(model, sample, first=0):
    logprobs = oracle_logits(model, sample["prompt"] + sample["reply"]).log_softmax(1)[len(sample["prompt"]) - 1 : -1]
    assert sample["top_ids"][:first] == sample["top_logprobs"][:first] == [[]] * first
    ids = torch.tensor(sample["top_ids"][first:])
    assert ids[:, 0].tolist() == sample["reply"][first:]
    for expected in (logprobs[first:].topk(8).values, logprobs[first:].gather(1, ids)):
        torch.testing.assert_close(torch.tensor(sample["top_logprobs"][first:]), expected, atol=2e-3, rtol=0)


async def test_replies_are_unchanged_and_only_unedited_greedy_ones_have_top_tokens(engine, tiny, tmp_path):
    greedy_reply = solo(engine, [request_for(30)], fixed(4))[0].tokens
    stopping = request_for(30, stop_token_ids=(greedy_reply[10],))
    requests = [*MIXED, request_for(20, frequency_penalty=1), stopping]
    expected = [list(reply.tokens) for reply in solo(engine, requests, fixed(4))]
    accepted_before = engine.stats.accepted_tokens
    async with capturing(engine, tmp_path) as generator:
        named = [replace(request, id=str(index)) for index, request in enumerate(requests)]
        assert await asyncio.gather(*(reply_to(generator, request) for request in named)) == expected
    assert engine.stats.accepted_tokens > accepted_before
    samples = sorted(read_samples(tmp_path), key=lambda sample: expected.index(sample["reply"]))
    assert [sample["reply"] for sample in samples] == expected
    assert [sample["prompt"] for sample in samples] == [engine.tokenizer.encode(each.prompt) for each in requests]
    assert [sample["temperature"] for sample in samples] == [each.sampling.temperature for each in requests]
    assert [index for index, sample in enumerate(samples) if sample["top_ids"]] == [0, 1, 6]
    for index in (0, 1, 6):
        assert_has_the_targets_top_tokens(tiny.target, samples[index])


async def test_a_tenants_reply_is_captured_unless_it_has_a_salt(engine, tmp_path):
    async with capturing(engine, tmp_path) as generator:
        for tokens, salt in ((3, ""), (4, "salt")):
            await reply_to(generator, replace(request_for(tokens), tenant=Tenant("a"), cache_salt=salt))
    assert [len(sample["reply"]) for sample in read_samples(tmp_path)] == [3]


async def test_a_sampled_reply_is_scored_with_the_noise_that_drew_it(engine, tiny, tmp_path):
    requests = [
        request_for(40, "a", temperature=1.5),
        request_for(40, "b", temperature=2, seed=-3, choice=2, top_k=20, top_p=0.8),
    ]
    async with capturing(engine, tmp_path) as generator:
        await asyncio.gather(*(reply_to(generator, request) for request in requests))
    samples = [Sample(**record) for record in read_samples(tmp_path)]
    target = Draft(open_trainable(tiny.target, None), torch.device("cpu"), DraftQuantization.NONE)
    assert min(score(target, [list(cut(sample)) for sample in samples])) >= 32  # bfloat16 products flip a few
    assert max(score(target, [list(cut(replace(sample, seed=None))) for sample in samples])) <= 20


async def test_the_reference_back_end_captures_tokens_alone(tiny, tmp_path):
    async with capturing(build(tiny.target, backend="reference", kv_size="1Mi"), tmp_path) as generator:
        reply = await reply_to(generator, request_for(3))
    assert [(sample["reply"], sample["top_ids"]) for sample in read_samples(tmp_path)] == [(reply, None)]


async def test_a_reply_that_was_moved_here_is_captured_whole(engine, tiny, tmp_path):
    [whole] = solo(engine, [request_for(20)], fixed(4))
    async with capturing(engine, tmp_path) as generator:
        await reply_to(generator, replace(request_for(20), generated=whole.tokens[:7]))
        # This one runs out of context, and its gateway would take it to a third engine.
        await reply_to(generator, replace(request_for(500), generated=(9,) * 390))
    [sample] = read_samples(tmp_path)
    assert (sample["prompt"], sample["reply"]) == (list(PROMPT), list(whole.tokens))
    assert_has_the_targets_top_tokens(tiny.target, sample, first=7)


async def test_a_reply_that_paused_for_a_slow_client_is_captured_once(engine, tmp_path):
    async with (
        capturing(engine, tmp_path, buffer_bytes=1000) as generator,
        generator.generate(request_for(390)) as chunks,
    ):
        await until(lambda: not engine.busy)
        reply = [token async for chunk in chunks for token in chunk.token_ids]
    [sample] = read_samples(tmp_path)
    assert sample["reply"] == reply
    assert len(sample["top_ids"]) == 390 and sample["top_ids"][0] == [], "it has resumed"


async def test_an_adapters_replies_are_not_captured(tiny, tmp_path):
    engine = build(tiny.target, adapters={"sql": save_adapter(tmp_path / "sql", tiny.target)}, kv_size="8Mi")
    async with capturing(engine, tmp_path / "store") as generator:
        await reply_to(generator, replace(request_for(3), model="sql"))
        reply = await reply_to(generator, request_for(4))
    assert [sample["reply"] for sample in read_samples(tmp_path / "store")] == [reply]


async def test_private_abandoned_failed_and_undrawn_replies_are_not_captured(engine, tmp_path, monkeypatch):
    async with capturing(engine, tmp_path) as generator:
        await reply_to(generator, replace(request_for(3), cache_salt="mine"))
        await reply_to(generator, replace(request_for(3), store=False))
        async with generator.generate(request_for(30, "abandoned")) as chunks:
            await anext(chunks)
            await until(lambda: not engine.busy)
        with monkeypatch.context() as patch, pytest.raises(RequestFailed):
            patch.setattr(engine.tokenizer, "token_bytes", lambda token: 1 / 0)
            await reply_to(generator, request_for(3, logprobs=1))
    async with capturing(engine, tmp_path, ratio=0) as generator:
        await reply_to(generator, request_for(3))
    assert list(tmp_path.iterdir()) == []


async def test_nothing_is_captured_with_a_trained_head(tmp_path):
    engine = build(save_target(tmp_path / "target"), Medusa().save(tmp_path / "head"), kv_size="8Mi", max_tokens=64)
    registry = CollectorRegistry()
    async with capturing(engine, tmp_path / "store", registry=registry) as generator:
        await reply_to(generator, request_for(3))
    assert registry.get_sample_value(metrics.CAPTURE, {"model_name": "model", "state": "head", "reason": ""}) == 1
    assert not (tmp_path / "store").exists()


async def test_a_gateway_that_does_not_know_of_store_gets_nothing_captured(engine, tmp_path):
    async with capturing(engine, tmp_path) as generator, serving(generator) as clients:
        relayed = [pb.Relayed(request=greedy("a", 1)), pb.Relayed(request=greedy("a", 2, store=True))]
        assert sum([len(reply.token_ids) async for reply in clients.generation().Relay(iter(relayed))]) == 3
    assert [len(sample["reply"]) for sample in read_samples(tmp_path)] == [2]


def state_of(server):
    [sample] = [sample for sample in server.samples() if sample.name == metrics.CAPTURE]
    return sample.labels["state"], sample.labels["reason"]


def stop(server):
    server.process.terminate()
    assert server.process.wait() == 0 and "Traceback" not in server.stderr


@pytest.mark.full
def test_a_server_outlives_a_broken_store_obeys_every_front_end_and_flushes_as_it_drains(tiny, tmp_path):
    volume = tmp_path / "volume"
    volume.touch()
    with Server(tmp_path, tiny.target, f"--capture={volume}/store") as server:
        server.wait_ready().complete(SECRET, 9)
        eventually(lambda: server.metric(metrics.CAPTURE_LOST_TOKENS) == 9)
        state, reason = state_of(server)
        assert state == "failing" and "Not a directory" in reason
        volume.unlink()
        server.complete(SECRET, 1)
        eventually(lambda: server.metric(metrics.CAPTURED_TOKENS) == 1 and state_of(server) == ("on", ""))

        with gateway(tmp_path, [server]) as router:
            for front in (server, router):
                front.complete(SECRET, 2)
                list(front.generation.Generate(greedy(SECRET, 3)))
                front.complete(SECRET, 4, extra_body={"store": False})
                front.complete(SECRET, 5, extra_body={"cache_salt": "mine"})
                list(front.generation.Generate(greedy(SECRET, 6, store=False)))
                refusal = front.http.post("/v1/completions", json={"prompt": SECRET, "store": True})
                assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "store")
        server.complete(SECRET, 7)
        stop(server)
        assert SECRET not in server.stderr
    assert sorted(len(sample["reply"]) for sample in read_samples(volume / "store")) == [1, 2, 2, 3, 3, 7]


@pytest.mark.full
def test_a_bucket_that_hangs_holds_up_neither_the_start_nor_a_reply_nor_the_exit(tiny, tmp_path, s3_server):
    flag = f"--capture={s3_server.new_bucket()}"
    with s3_server.frozen(), Server(tmp_path, tiny.target, flag, env=s3_server.environment) as server:
        assert server.wait_ready().complete(SECRET, 9).usage.completion_tokens == 9
        stop(server)
        assert "Samples are lost" not in server.stderr, "it has waited for the S3 client to give up"


@pytest.mark.full
def test_two_ranks_capture_a_reply_once_into_a_bucket(tiny, tmp_path, s3_server, s3_url):
    with Server(
        tmp_path, tiny.target, f"--capture={s3_url}", "--tensor-parallel=2", env=s3_server.environment
    ) as server:
        server.wait_ready().complete(SECRET, 9)
        stop(server)
    [sample] = read_samples(s3_url)
    assert_has_the_targets_top_tokens(tiny.target, sample)


def test_without_capture_no_prompt_or_reply_is_written_anywhere(tiny, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(home)
    env = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(home))
    with Beside(
        tmp_path, tiny.target, "serve", tiny.target, "--device=cpu", "--kv-size=8Mi", "--log-requests", env=env
    ) as server:
        server.wait_ready()
        started = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
        reply = server.complete(SECRET, 40).choices[0].text
        tokens = server.generation.Tokenize(greedy(SECRET, 1)).ids
        assert not any("capture" in sample.name for sample in server.samples())
        stop(server)
        assert len(logged(server)) == 1
    assert {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}.items() <= started.items()
    log = (server.folder / "stdout").read_text() + server.stderr
    assert not any(text in log for text in (SECRET, reply, json.dumps(reply)[1:-1]))
    assert ",".join(map(str, tokens)) not in log.replace(" ", "")
