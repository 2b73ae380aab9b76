"""LoRA adapters behind the gateway for vLLM."""

import json

from aiohttp import web

from specfleet_gateway.router.proxy.body import read_body
from tests.support.front_end import until
from tests.support.proxy import ENGINE, proxy


async def answer_if_served(request):
    served = (await request.json())["model"] in ("model", *request[ENGINE].adapters)
    return web.json_response({}, status=200 if served else 404)


async def listed(front):
    return {card["id"]: card.get("parent") for card in (await front.http.get("/v1/models")).json()["data"]}


async def status_of(front, model):
    return (await front.http.post("/v1/completions", json={"model": model, "prompt": "Once"})).status_code


async def test_an_adapter_is_listed_and_sent_only_where_it_is_served():
    async with proxy() as front:
        first = await front.add(answer_if_served)
        second = await front.add(answer_if_served)
        second.adapters = ["sql"]
        await until(lambda: front.fleet.model.adapters)
        assert await listed(front) == {"model": None, "sql": "model", "alias": None}
        assert await status_of(front, "sql") == 200
        assert (len(first.requests), len(second.requests)) == (0, 1)
        assert await status_of(front, "other") == 404


async def test_a_replica_that_has_just_dropped_an_adapter_is_passed_over():
    async def not_found(request):
        return web.json_response({}, status=404)

    async with proxy() as front:
        engines = [await front.add(not_found), await front.add(answer_if_served)]
        for engine in engines:
            engine.adapters = ["sql"]
        await until(lambda: len(front.fleet.serving(model="sql")) == 2)
        assert await status_of(front, "sql") == 200
        engines[1].answer = not_found
        assert await status_of(front, "sql") == 404


async def test_at_zero_replicas_the_deployments_adapters_are_listed_and_held_for():
    async with proxy(hold_timeout=0) as front:
        front.fleet.update({}, "model", ["sql"])
        assert await listed(front) == {"model": None, "sql": "model", "alias": None}
        assert (await status_of(front, "sql"), await status_of(front, "other")) == (503, 404)


def test_each_adapter_has_prefixes_of_its_own_and_the_models_names_share_theirs():
    def digests(model):
        data = json.dumps({"model": model, "prompt": "Once " * 100}).encode()
        return set(read_body(data, "application/json", ["sql", "legal"]).hashes.digests.values())

    assert digests("model") == digests("alias")
    assert not digests("sql") & (digests("model") | digests("legal"))
