"""Which vLLM replica gets a request."""

import json
from collections import Counter
from types import SimpleNamespace

from aiohttp import web

from specfleet_api.proto import specfleet_pb2 as pb
from specfleet_gateway.router.load_balancer import HashingBalancer
from specfleet_gateway.router.proxy.body import read_body
from tests.support.front_end import until
from tests.support.proxy import proxy

SYSTEM = {"role": "system", "content": "Be helpful. " * 300}


def idle_replicas(count):
    return [SimpleNamespace(name=f"pod-{number}", load=0, draft="", report=pb.Report()) for number in range(count)]


def hashes(**body):
    return read_body(json.dumps(body).encode(), "application/json").hashes


def talk(conversation, turns):
    return hashes(messages=[SYSTEM, *[{"role": "user", "content": f"Talk {conversation}. " * 60}] * turns])


def test_gateways_that_share_no_state_keep_a_conversation_on_one_replica_and_spread_the_conversations():
    replicas = idle_replicas(3)
    gateways = [HashingBalancer() for _ in range(2)]
    for conversation in range(100, 110):
        gateways[conversation % 2].choose(replicas, talk(conversation, 1))
    homes = [
        [
            gateways[(conversation + turns) % 2].choose(replicas, talk(conversation, turns)).name
            for conversation in range(24)
        ]
        for turns in range(1, 7)
    ]
    assert homes[1:] == homes[:-1] and sorted(Counter(homes[0]).values())[-3] >= 4


def test_questions_on_one_document_meet_and_a_new_replica_takes_only_its_share():
    def homes(replicas, question):
        prompts = [hashes(prompt=f"Document {number}. " * 200 + question * 100) for number in range(40)]
        return [balancer.choose(replicas, prompt).name for prompt in prompts]

    balancer = HashingBalancer()
    before = homes(idle_replicas(3), "Why? ")
    assert homes(idle_replicas(3), "When? ") == before
    moved = [new for old, new in zip(before, homes(idle_replicas(4), "How? "), strict=True) if old != new]
    assert set(moved) == {"pod-3"} and len(moved) < 20


def test_a_hot_prompt_spills_over():
    replicas = idle_replicas(3)
    balancer = HashingBalancer()
    for _ in range(60):
        balancer.choose(replicas, talk(0, 1)).load += 1
    assert max(replica.load for replica in replicas) <= 26


def test_the_hashes_follow_the_cache_scope():
    def shared_bytes(**fields):
        messages = [SYSTEM, {"role": "user", "content": "Secret. " * 300}]
        ours = hashes(messages=messages, user="ann").digests
        return max((size for size, _ in ours.items() & hashes(messages=messages, **fields).digests.items()), default=0)

    assert shared_bytes(user="ann", cache_salt="other") == 0
    assert shared_bytes(user="bob") == shared_bytes(user="ann", metadata={"user_id": "bob"}) == 0
    assert shared_bytes(user="ann") > 5500


async def test_a_replica_that_others_have_filled_is_passed_over():
    body = {"prompt": "Once " * 100}
    async with proxy(HashingBalancer()) as front:
        engines = [await front.add() for _ in range(2)]
        await front.http.post("/v1/completions", json=body)
        other, home = sorted(engines, key=lambda engine: len(engine.requests))
        home.waiting = 5
        await until(lambda: front.fleet.replicas[home.address].load == 5)
        await front.http.post("/v1/completions", json=body)
        assert len(other.requests) == 1


async def test_the_only_replica_with_the_draft_gets_some_requests_that_have_another_home():
    body = {"prompt": "Once " * 100}
    async with proxy(HashingBalancer()) as front:
        engines = [await front.add() for _ in range(2)]
        await front.http.post("/v1/completions", json=body)
        probe, home = sorted(engines, key=lambda engine: len(engine.requests))
        probe.draft = "org/small"
        await until(lambda: front.fleet.replicas[probe.address].draft)
        for _ in range(15):
            await front.http.post("/v1/completions", json=body)
        assert (len(probe.requests), len(home.requests)) == (2, 14)


async def test_a_draft_on_trial_and_its_control_both_get_requests_that_have_one_home():
    async with proxy(HashingBalancer()) as front:
        engines = [await front.add() for _ in range(2)]
        for engine, version in zip(engines, ("v1", "v2"), strict=True):
            engine.draft = f"org/small-{version}"
        await until(lambda: all(replica.draft for replica in front.fleet.replicas.values()))
        for question in range(16):
            body = {"messages": [SYSTEM, {"role": "user", "content": f"Why {question}?"}]}
            await front.http.post("/v1/chat/completions", json=body)
        assert sorted(len(engine.requests) for engine in engines) == [2, 14]


async def test_in_a_rollout_a_request_finds_its_model_and_a_long_enough_context():
    async def too_long(request):
        return web.Response(status=400)

    async with proxy() as front:
        short = await front.add(too_long, max_model_len=10)
        new = await front.add(model="new")
        long = await front.add()
        for model in ("new", "model"):
            assert (await front.http.post("/v1/completions", json={"model": model})).status_code == 200
        assert [len(engine.requests) for engine in (short, new, long)] == [1, 1, 1]
        long.answer = too_long
        assert (await front.http.post("/v1/completions", json={"model": "model"})).status_code == 400


async def test_a_stored_response_is_found_on_whichever_replica_has_it():
    def storing(response_id):
        async def answer(request):
            found = response_id in request.path + await request.text()
            return web.Response(status=200 if found else 404, text=request.method)

        return answer

    async with proxy() as front:
        for response_id in ("resp_a", "resp_b", "resp_c"):
            await front.add(storing(response_id))
        for reply in (
            await front.http.get("/v1/responses/resp_b"),
            await front.http.post("/v1/responses/resp_c/cancel"),
            await front.http.post("/v1/responses", json={"previous_response_id": "resp_c"}),
        ):
            assert (reply.status_code, reply.text) == (200, reply.request.method)
        assert (await front.http.get("/v1/responses/resp_d")).status_code == 404
