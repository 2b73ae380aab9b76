"""Where requests go, and when they move, among scripted engines that differ. They speak through the real service."""

import asyncio
from dataclasses import replace

import pytest

from specfleet_api.generation import (
    Chat,
    InvalidRequest,
    Message,
    Overloaded,
    Request,
    Sampling,
    Unavailable,
)
from specfleet_gateway.generator import UnknownModel, find_model
from specfleet_gateway.openai.merge_streams import generate_all
from specfleet_gateway.router.admission import MIN_FURTHER_CHOICES
from tests.support.front_end import until
from tests.support.scripted_fleet import PAUSE_AT, Engine, gateway


def ask(max_tokens=None, prompt="Once", **fields):
    return Request("id", prompt, Sampling(max_tokens=max_tokens), **fields)


def choices(count, prompt, caller):
    return [replace(ask(10, prompt, caller=caller), id=f"{caller}-{choice}") for choice in range(count)]


def whole(chunks):
    """Returns the length and the finish reason of a reply in which no token is missing or repeated."""
    assert [token for chunk in chunks for token in chunk.token_ids] == list(range(1, len(chunks) + 1))
    return len(chunks), chunks[-1].finish_reason


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_a_request_reaches_the_engine_whole_and_a_resumed_one_too(host):
    chat = Chat((Message("user", "Hi"),), thinking=False)
    request = ask(9, chat, priority=-2, caller="caller", end_user="user", cache_salt="salt")
    async with gateway() as front:
        first = await front.add(Engine(paused=True), host)
        chunks, reading = await front.begin(request)
        second = await front.add(Engine(), host)
        await front.kill(first)
        await reading
    assert whole(chunks) == (9, "length") and all(chunk.in_thought for chunk in chunks)
    for [seen] in (first.requests, second.requests):
        assert (seen.prompt, seen.priority, seen.caller) == (chat, -2, "caller")
        assert (seen.end_user, seen.cache_salt) == ("user", "salt")


@pytest.mark.parametrize(
    ("max_tokens", "other", "moves", "length"),
    [
        (50, {"max_model_len": 20}, False, 50),
        (None, {"max_model_len": 99}, False, 96),
        (50, {"lossy_kv": "dtype=int8"}, False, 50),
        (50, {"max_model_len": 54}, True, 50),
        (None, {"max_model_len": 200}, True, 96),
    ],
)
async def test_a_reply_leaves_a_draining_replica_only_for_one_that_can_finish_it(max_tokens, other, moves, length):
    async with gateway() as front:
        old = await front.add(Engine(paused=True))
        chunks, reading = await front.begin(ask(max_tokens))
        new = await front.add(Engine(**other))
        await old.drain()
        if not moves:
            old.unpaused.set()
        await reading
    assert whole(chunks) == (length, "length") and len(new.requests) == moves


async def test_a_reply_keeps_its_place_while_the_other_replica_refuses_it():
    async with gateway() as front:
        old = await front.add(Engine(paused=True))
        chunks, reading = await front.begin(ask(50))
        new = await front.add(Engine())
        new.full = True
        await old.drain()
        await until(lambda: new.refusals > 1)
        await front.kill(new)
        old.unpaused.set()
        await reading
    assert whole(chunks) == (50, "length") and len(old.requests) == 1


async def test_a_draining_gateway_finishes_a_reply_on_a_draining_replica():
    async with gateway(hold_timeout=0) as front:
        engine = await front.add(Engine(paused=True))
        chunks, reading = await front.begin(ask(50))
        draining = asyncio.create_task(front.admission.drain())
        front.fleet.update({name: each._replace(terminating=True) for name, each in front.endpoints.items()})
        await engine.drain()
        assert not draining.done()
        engine.unpaused.set()
        await asyncio.gather(reading, draining)
    assert whole(chunks) == (50, "length")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"max_model_len": 6}, "long enough context for it, which may take 54 tokens"),
        ({"max_model_len": 20}, "long enough context"),
        ({"lossy_kv": "dtype=int8"}, "KV settings"),
    ],
)
async def test_a_reply_that_no_replica_can_finish_ends_in_an_error_and_not_in_length(other, message):
    async with gateway() as front:
        old = await front.add(Engine(paused=True))
        chunks, reading = await front.begin(ask(50))
        await front.add(Engine(**other))
        await front.kill(old)
        with pytest.raises(Unavailable, match=message):
            await reading
    assert whole(chunks)[1] is None


async def test_a_reply_whose_replica_dies_may_end_early_enough_for_a_shorter_one():
    async with gateway() as front:
        old = await front.add(Engine(paused=True))
        chunks, reading = await front.begin(ask())
        await front.add(Engine(max_model_len=20, ends_at=10))
        await front.kill(old)
        await reading
    assert whole(chunks) == (10, "stop")


async def test_an_engine_that_finds_a_request_invalid_in_mid_reply_has_the_last_word():
    async with gateway() as front:
        engine = await front.add(Engine(paused=True))
        _, reading = await front.begin(ask(50))
        other = await front.add(Engine())
        engine.error = InvalidRequest("schema", "the schema is too complex")
        engine.unpaused.set()
        with pytest.raises(InvalidRequest, match="the schema is too complex"):
            await reading
    assert not other.requests


async def test_a_new_request_goes_to_a_replica_whose_context_fits():
    async with gateway() as front:
        long = await front.add(Engine(running=50))
        short = await front.add(Engine(max_model_len=20))
        assert front.router.model().max_model_len == 100
        for request, length in ((ask(17), 17), (ask(1, "x" * 30), 1), (ask(17, (1, 2, 3, 4)), 17), (ask(), 96)):
            assert whole(await front.reply(request)) == (length, "length")
        assert not short.requests
        assert whole(await front.reply(ask(16))) == (16, "length") and len(short.requests) == 1

        long.report.waiting = 50
        await until(lambda: any(replica.report.waiting for replica in front.fleet.serving()))
        assert whole(await front.reply(ask(17))) == (17, "length")
        assert whole(await front.reply(ask())) == (16, "length")


def offered(front):
    model = front.router.model()
    return {model.name, *model.others}


async def test_a_model_that_no_replica_serves_is_not_offered_while_another_is_served():
    async with gateway("typo") as front:
        assert offered(front) == {"typo"}
        held = asyncio.create_task(front.reply(ask(5, model="typo")))
        await until(lambda: front.fleet.held_requests)
        engine = await front.add(Engine())
        with pytest.raises(UnknownModel, match="use 'model'"):
            await held
        assert offered(front) == {"model"}
        with pytest.raises(UnknownModel):
            find_model(front.router, "typo", ())

        await front.kill(engine)  # Its pod stays, and will start again.
        await until(lambda: not front.fleet.serving())
        assert offered(front) == {"model"}

        front.endpoints.clear()
        front.fleet.update({}, "mended")
        assert offered(front) == {"mended"}
        held = asyncio.create_task(front.reply(ask(5, model="mended")))
        await until(lambda: front.fleet.held_requests)
        await front.add(Engine(model="mended"))
        assert whole(await held) == (5, "length")


@pytest.mark.parametrize(("prompt", "replicas"), [("word " * 100, 1), ("Once", 2)], ids=["long", "short"])
async def test_the_choices_of_one_prompt_stay_together_unless_it_is_short(prompt, replicas):
    async with gateway() as front:
        engines = [await front.add(Engine(1000, paused=True)) for _ in range(2)]
        await front.open(choices(32, prompt, "caller"))
        assert sum(bool(engine.requests) for engine in engines) == replicas


async def test_requests_with_many_choices_shut_no_other_out():
    async with gateway(max_streams=3) as front:
        await front.add(Engine(1000, paused=True))
        for caller in "ab":
            await front.open(choices(128, "Once", caller))
        await front.open(choices(2, "Once", "c"))
        with pytest.raises(Overloaded, match="3 open requests"):
            await front.reply(ask(1))


async def test_a_large_prompt_counts_once_and_further_choices_are_bounded():
    async with gateway("model", max_streams=2, max_held=2) as front:
        requests = choices(MIN_FURTHER_CHOICES + 2, "x" * 4_000_000, "caller")
        held = [asyncio.create_task(front.reply(request)) for request in (*requests, ask(1))]
        with pytest.raises(Overloaded, match=f"{MIN_FURTHER_CHOICES} further choices"):
            await held.pop(-2)
        assert front.fleet.held_requests == len(held) and not any(task.done() for task in held)
        for task in held:
            task.cancel()
        await asyncio.wait(held)


async def test_a_request_that_a_stopping_gateway_holds_gets_all_of_its_choices():
    async with gateway("model") as front:

        async def finish_reasons():
            async with generate_all(front.router, choices(3, "Once", "caller")) as chunks:
                return [chunk.finish_reason async for chunk in chunks if chunk.finish_reason]

        held = asyncio.create_task(finish_reasons())
        await until(lambda: front.fleet.held_requests)
        draining = asyncio.create_task(front.admission.drain())
        engine = await front.add(Engine(paused=True))
        await until(lambda: len(engine.requests) == 3 or held.done())
        engine.unpaused.set()
        assert await held == ["length"] * 3
        await draining


async def test_a_request_for_an_adapter_goes_only_to_a_replica_that_has_it():
    async with gateway(hold_timeout=0) as front:
        plain = await front.add(Engine())
        adapted = await front.add(Engine(adapters={"sql": "v1"}))
        replies = [await front.reply(ask(2, f"prompt {number}", model="sql")) for number in range(8)]
        assert (len(plain.requests), [each.model for each in adapted.requests]) == (0, ["sql"] * 8)
        named = find_model(front.router, "sql", ())
        assert (replies[0][0].model, replies[0][0].fingerprint) == ("sql", named.fingerprint)
        assert named.fingerprint != front.router.model().fingerprint
        adapted.report.ClearField("adapters")  # The gateway has yet to hear of this, and must not use the base model.
        with pytest.raises((UnknownModel, Unavailable)):
            await front.reply(ask(2, model="sql"))
        await until(lambda: not front.router.model().adapters)
        with pytest.raises(UnknownModel):
            await front.reply(ask(2, model="sql"))
        assert not plain.requests and len(adapted.requests) == 8


async def test_a_reply_resumes_only_where_its_adapter_has_the_same_weights():
    async with gateway() as front:
        first = await front.add(Engine(paused=True, adapters={"sql": "v1"}, logits_fingerprint="logits"))
        chunks, reading = await front.begin(ask(9, model="sql"))
        others = [
            await front.add(Engine(logits_fingerprint="logits")),
            await front.add(Engine(adapters={"sql": "v2"}, logits_fingerprint="logits")),
        ]
        await first.drain()
        assert len(chunks) == PAUSE_AT
        same = await front.add(Engine(adapters={"sql": "v1"}, logits_fingerprint="logits"))
        await reading
    assert whole(chunks) == (9, "length") and not any(each.requests for each in others)
    assert [(each.model, each.fingerprint) for each in same.requests] == [("sql", chunks[0].fingerprint)]


async def test_an_adapter_is_offered_at_zero_replicas_and_waited_for_while_it_loads():
    async with gateway() as front:
        front.fleet.update({}, "model", ["sql"])
        assert find_model(front.router, "sql", ()).name == "sql"
        held = asyncio.create_task(front.reply(ask(2, model="sql")))
        engine = await front.add(Engine(pending_adapters=["sql"]))
        with pytest.raises(Unavailable, match="adapter 'sql' has yet to load"):
            find_model(front.router, "sql", ())
        enough = engine.reports_sent + 5
        await until(lambda: engine.reports_sent > enough)
        engine.report.adapters["sql"] = "v1"
        assert whole(await held) == (2, "length")
