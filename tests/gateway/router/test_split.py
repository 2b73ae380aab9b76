"""A canary's share of the requests in the gRPC router."""

from dataclasses import replace

import pytest

from specfleet_api.generation import (
    Chat,
    InvalidRequest,
    Message,
    Overloaded,
    Request,
    RequestFailed,
    Sampling,
    Unavailable,
)
from specfleet_gateway.generator import UnknownModel
from specfleet_gateway.router.split import request_percentile
from tests.support.front_end import until
from tests.support.scripted_fleet import PAUSE_AT, Engine, gateway

SYSTEM = Message("system", "Be brief. " * 3)


def chat(number, turns=0, max_tokens=2, **fields):
    later = [Message("assistant", "Yes"), Message("user", "Why?")] * turns
    messages = (SYSTEM, Message("user", f"Question {number}"), *later)
    return Request("request", Chat(messages), Sampling(max_tokens=max_tokens), **fields)


def outcomes(front):
    return {sample.labels["outcome"]: sample.value for family in front.admission.collect() for sample in family.samples}


def reweigh(front, weight):
    canaries = {
        name: each._replace(canary_weight=weight) for name, each in front.endpoints.items() if not each.is_stable
    }
    front.endpoints |= canaries
    front.fleet.update(front.endpoints)


@pytest.mark.parametrize("end_user", ["", "the-whole-application"])
def test_the_share_holds_with_one_system_prompt_and_one_user(end_user):
    percentiles = [request_percentile(chat(number, end_user=end_user)) for number in range(4000)]
    for weight in (1, 10, 50):
        assert sum(each < weight for each in percentiles) / 40 == pytest.approx(weight, abs=0.5 + weight / 20)


def test_a_growing_bare_prompt_keeps_its_side_by_its_end_user():
    first = Request("request", "Once", Sampling())
    later = replace(first, prompt="Once upon")
    assert request_percentile(first) != request_percentile(later)
    assert request_percentile(replace(first, end_user="ann")) == request_percentile(replace(later, end_user="ann"))


@pytest.mark.parametrize("canary_context", [90, 100, 200])
async def test_a_conversation_has_one_side_through_every_gateway(canary_context):
    async def on_canary(turns):
        async with gateway() as front:
            await front.add(Engine(ends_at=1))
            canary = await front.add(Engine(canary_context, ends_at=1), canary_weight=30)
            for number in range(30):
                await front.reply(chat(number, turns, max_tokens=None))
            return {request.prompt.messages[1].content for request in canary.requests}

    first = await on_canary(turns=0)
    assert 4 <= len(first) <= 14
    assert await on_canary(turns=1) == first


async def test_at_weight_0_a_canary_gets_nothing_even_alone():
    async with gateway("model", hold_timeout=0) as front:
        canary = await front.add(Engine(model="new"), canary_weight=0)
        assert (front.fleet.model.name, front.fleet.model.others) == ("model", ())
        with pytest.raises(Unavailable):
            await front.reply(chat(0))
        assert not canary.requests
        reweigh(front, 0.001)
        assert await front.reply(chat(0))


class Failing(Engine):
    """Admits a request, and raises in place of its first token."""

    async def _chunks(self, request, prompt):
        raise self.error
        yield


@pytest.mark.parametrize("error", [RequestFailed("NaN"), InvalidRequest("tools", "no"), Unavailable("it has died")])
async def test_what_a_canary_fails_goes_to_the_old_side_and_to_no_other_canary(error):
    async with gateway() as front:
        await front.add(Engine())
        canaries = [await front.add(Failing(), canary_weight=100) for _ in range(3)]
        for canary in canaries:
            canary.error = error
        assert len(await front.reply(chat(0))) == 2
        assert sum(len(canary.requests) for canary in canaries) == 1
        assert outcomes(front) == {"rejected" if isinstance(error, InvalidRequest) else "stable": 1}


async def test_a_request_that_both_sides_call_invalid_does_not_count_against_the_canary():
    async with gateway() as front:
        for weight in (None, 100):
            engine = await front.add(Failing(), canary_weight=weight)
            engine.error = InvalidRequest("tools", "no")
        with pytest.raises(InvalidRequest):
            await front.reply(chat(0))
        assert outcomes(front) == {}


async def test_a_full_or_dead_canary_sheds_requests_and_a_full_old_side_does_not():
    async with gateway() as front:
        old = await front.add(Engine())
        canary = await front.add(Engine(), canary_weight=100)
        canary.full = True
        await front.reply(chat(0))
        canary.full = False
        canary.report.waiting = 10
        await until(lambda: any(replica.report.waiting for replica in front.fleet.serving()))
        await front.reply(chat(0))

        canary.report.waiting = 0
        reweigh(front, 0.001)
        old.full = True
        with pytest.raises(Overloaded):
            await front.reply(chat(0))

        old.full = False
        reweigh(front, 100)
        await front.kill(canary)
        await front.reply(chat(0))
        assert (len(old.requests), canary.refusals, canary.requests) == (3, 1, [])


async def test_a_prompt_too_long_for_the_canary_stays_on_the_old_side():
    async with gateway() as front:
        await front.add(Engine(100))
        canary = await front.add(Engine(20), canary_weight=100)
        await front.reply(chat(0))
        reweigh(front, 0.001)
        await front.reply(chat(0))
        assert not canary.requests
        assert outcomes(front) == {"rejected": 1, "stable": 1}


async def test_a_stable_reply_never_goes_on_at_a_canary_with_its_fingerprint():
    async with gateway(hold_timeout=0) as front:
        old = await front.add(Engine(paused=True))
        chunks, reading = await front.begin(chat(0, max_tokens=9))
        canary = await front.add(Engine(), canary_weight=100)
        await old.drain()
        await front.kill(old)
        with pytest.raises(Unavailable, match="cut short"):
            await reading
        assert (len(chunks), canary.requests) == (PAUSE_AT, [])


async def test_a_canarys_reply_ends_there_after_a_roll_back():
    async with gateway() as front:
        old = await front.add(Engine())
        canary = await front.add(Engine(model="new", paused=True), canary_weight=100)
        chunks, reading = await front.begin(chat(0, max_tokens=9))
        reweigh(front, 0)
        await canary.drain()
        canary.unpaused.set()
        await reading
        assert (len(chunks), old.requests) == (9, [])


async def test_a_models_name_selects_its_side_and_the_old_one_leads():
    async with gateway("new") as front:
        await front.add(Engine(model="old"))
        await front.add(Engine(model="new"), canary_weight=100)
        assert (front.fleet.model.name, front.fleet.model.others) == ("old", ("new",))
        assert (await front.reply(chat(0, model="old")))[0].model == "old"
        assert (await front.reply(chat(0)))[0].model == "new"
        reweigh(front, 0.001)
        assert (await front.reply(chat(0, model="new")))[0].model == "new"
        assert outcomes(front) == {"unknown_model": 1, "canary": 2}
        reweigh(front, 0)
        with pytest.raises(UnknownModel):
            await front.reply(chat(0, model="new"))
