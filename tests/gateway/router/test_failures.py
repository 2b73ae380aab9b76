"""Streams resume on another replica when their engine goes."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from specfleet_api import metrics
from tests.support.gateway import busy, engines, folder_in, gateway, tuned_gateway
from tests.support.server import Server
from tests.support.tiny_models import SPECIALS
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

TIMEOUTS = {"silence_s": 6, "drain_grace_s": 1}
"""The silence stays long enough that a busy machine is not taken for a frozen engine."""


def test_one_stream_outlives_a_killed_a_frozen_and_a_draining_engine(tmp_path, tiny):
    options = {"max_tokens": 800, "temperature": 1, "seed": 5, "stop": ["never", "ÿÿÿÿ"]}
    with (
        engines(tmp_path, 4, tiny.target) as remaining,
        tuned_gateway(tmp_path, remaining, replica_timeouts=TIMEOUTS) as front,
        ThreadPoolExecutor() as pool,
    ):
        expected = front.complete(**options).choices[0].text
        with ExitStack() as gates:
            for engine in remaining:
                gates.enter_context(engine.gate("slow"))
            chunks = []
            stream = front.complete(**options, stream=True, stream_options={"include_usage": True})
            reading = pool.submit(lambda: [chunks.append(chunk) for chunk in stream])
            for signal_number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM):
                engine = busy(remaining)
                remaining.remove(engine)
                enough = len(chunks) + 3
                eventually(lambda enough=enough: len(chunks) > enough)
                engine.process.send_signal(signal_number)
            busy(remaining)
            assert engine.process.wait(60) == 0
        reading.result()
        assert "".join(chunk.choices[0].text for chunk in chunks[:-1]) == expected
        assert chunks[-1].usage.completion_tokens == 800
        eventually(lambda: front.metric(metrics.RESUMED) == 3)


def copy_with(model, folder, template, end_token, **generation_config):
    """Returns a model with the same weights, and another chat template, end token and generation config."""
    shutil.copytree(model, folder)
    (folder / "chat_template.jinja").write_text(template + "{% for m in messages %}{{ m.content }}{% endfor %}")
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    tokenizer_config = folder / "tokenizer_config.json"
    tokenizer_config.write_text(json.dumps(json.loads(tokenizer_config.read_text()) | {"eos_token": end_token}))
    return str(folder)


def test_a_resumed_stream_keeps_its_sampling_end_tokens_prompt_and_length(tmp_path, tiny):
    first = copy_with(tiny.target, tmp_path / "a", "First", SPECIALS[0], temperature=0.7, top_k=20)
    second = copy_with(tiny.target, tmp_path / "b", "Second", SPECIALS[1], top_p=0.5, min_p=0.1, eos_token_id=[1, 70])
    messages = [{"role": "user", "content": "Once"}]

    def chat(server, **options):
        options |= {"seed": 3, "logit_bias": {"0": -100, "1": 4}}  # Only the second model's end token is likely.
        return server.openai.chat.completions.create(model="chat", messages=messages, **options)

    with (
        Server(folder_in(tmp_path), first, "--alias=chat", "--max-model-len=80") as old,
        Server(folder_in(tmp_path), second, "--alias=chat", hold_load=True) as new,
        gateway(tmp_path, [old, new], "--alias=chat", serving=1) as front,
    ):
        expected = chat(old)
        assert expected.usage.total_tokens == 80
        assert chat(old, extra_body={"stop_token_ids": [1], "min_tokens": 5}).choices[0].finish_reason == "stop"
        generated = old.metric(metrics.GENERATION_TOKENS)
        with old.gate("linger"):
            stream = chat(front, stream=True, stream_options={"include_usage": True})
            chunks = [next(stream)]
            eventually(lambda: old.metric(metrics.GENERATION_TOKENS) > generated + 1)
            (new.folder / "load").unlink()
            eventually(lambda: front.metric(metrics.REPLICAS) == 2)
            old.process.kill()
        *chunks, last = (*chunks, *stream)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.choices[0].message.content
        assert (chunks[-1].choices[0].finish_reason, last.usage.total_tokens) == ("length", 80)
        assert new.metric(metrics.GENERATION_TOKENS) > 50


@pytest.mark.full
@pytest.mark.parametrize("change", ["--max-model-len=64", "--kv-dtype=int8"])
def test_a_reply_ends_on_its_draining_engine_if_the_new_one_could_not_finish_it(tmp_path, tiny, change):
    with (
        engines(tmp_path, 1, tiny.target) as (old,),
        engines(tmp_path, 1, tiny.target, change, hold_load=True) as (new,),
        gateway(tmp_path, [old, new], serving=1) as front,
    ):
        expected = front.complete(max_tokens=400).choices[0].text
        with old.gate("slow"):  # The reply then outlasts the gateway's patience with a draining engine.
            with old.gate("linger"):
                stream = front.complete(max_tokens=400, stream=True)
                chunks = [next(stream)]
                (new.folder / "load").unlink()
                eventually(lambda: front.metric(metrics.REPLICAS) == 2)
                old.process.terminate()
                front.process.terminate()
            chunks += stream
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected
        assert new.metric(metrics.GENERATION_TOKENS) == 0
        assert (old.process.wait(60), front.process.wait(60)) == (0, 0)


@pytest.mark.full
def test_a_reply_does_not_go_on_with_another_model(tmp_path, tiny):
    with (
        engines(tmp_path, 1, tiny.target) as (old,),
        engines(tmp_path, 1, tiny.draft, hold_load=True) as (new,),
        gateway(tmp_path, [old, new], serving=1) as front,
        old.gate("slow"),
    ):
        stream = front.complete(max_tokens=2000, stream=True)
        first = next(stream).system_fingerprint
        with old.gate("linger"):
            (new.folder / "load").unlink()
            eventually(lambda: front.metric(metrics.REPLICAS) == 2)
            assert {model.id for model in front.openai.models.list()} == {tiny.target, tiny.draft}
            for engine in (old, new, old, new):
                reply = front.openai.completions.create(model=engine.model, prompt="a", max_tokens=1)
                assert (reply.model, reply.system_fingerprint == first) == (engine.model, engine is old)
            old.process.kill()
        with pytest.raises(openai.APIError, match="no replica runs the model that began the reply"):
            list(stream)
        assert front.http.post("/v1/completions", json={"prompt": "a"}).json()["model"] == tiny.draft


def test_requests_wait_for_a_replica_within_limits_and_a_stopping_gateway_finishes_them(tmp_path, tiny):
    with (
        engines(tmp_path, 1, tiny.target, hold_load=True) as (engine,),
        gateway(tmp_path, [engine], f"--model={tiny.target}", "--max-held=2", serving=0) as front,
        gateway(tmp_path, [engine], f"--model={tiny.target}", "--hold-timeout=1", serving=0) as hasty,
        ThreadPoolExecutor() as pool,
    ):
        assert front.http.get("/v1/models").json()["data"][0]["max_model_len"] is None
        held = [pool.submit(front.complete) for _ in range(2)]
        eventually(lambda: front.metric(metrics.HELD) == 2)
        with pytest.raises(openai.RateLimitError, match="2 requests are already waiting"):
            front.complete()
        with pytest.raises(openai.InternalServerError, match=r"no replica of .* could take the request in 1 s"):
            hasty.complete()
        front.process.terminate()
        eventually(lambda: front.http.get("/health").status_code == 503)
        (engine.folder / "load").unlink()
        assert [each.result().system_fingerprint for each in held] == [engine.complete().system_fingerprint] * 2
        assert front.process.wait(60) == 0


@pytest.mark.full
def test_a_stuck_engine_loses_its_streams_to_another_and_ends_at_one_signal(tmp_path, tiny):
    with (
        engines(tmp_path, 2, tiny.target, "--stuck-after=2") as both,
        tuned_gateway(tmp_path, both, replica_timeouts=TIMEOUTS) as front,
    ):
        expected = front.complete(max_tokens=300).choices[0].text
        with ThreadPoolExecutor() as pool, ExitStack() as lingering:
            for engine in both:
                lingering.enter_context(engine.gate("linger"))
            reply = pool.submit(front.complete, max_tokens=300)
            stuck = busy(both)
            with stuck.gate("step"):
                stuck.wait_held()
                lingering.close()
                assert reply.result().choices[0].text == expected
                stuck.process.terminate()
                assert stuck.process.wait(60) == 1
