"""Tenants in the scheduler. Time is simulated: a step takes what an assumed cost curve says."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from specfleet_engine.executor.cost_model import PassSize
from specfleet_engine.scheduling.step_limit import EXPECTED_S
from specfleet_store.tenants import NO_TENANT, Tenant
from tests.support.adapters import save_adapter
from tests.support.costs import assume_costs
from tests.support.engine import PLAIN, ask, build, choices, fixed, solo, submit, watch_batches, watch_draft
from tests.support.kv import PAGE_BYTES

URGENT = Tenant("chat", -1)
BATCH = Tenant("batch", 10)
PEER = Tenant("other", 10)


class Replica:
    """An engine, and clients that each keep some requests of a tenant open."""

    def __init__(self, tiny, pages=None, draft=None, **settings):
        if pages:
            settings |= {"kv_size": str(pages * PAGE_BYTES), "max_model_len": 8 * pages}
        self.now = 0.0
        self.engine = assume_costs(build(tiny.target, draft, clock=self._clock, **settings), free_tokens=8)
        self.engine.set_policy(PLAIN)
        self.batches = watch_batches(self.engine)
        self.sent = {}
        self._clients = []
        self._numbers = count()

    def _clock(self):
        self.now += 1e-9
        return self.now

    def send(self, tenant, prompt_tokens=20, reply_tokens=1, **fields):
        number = next(self._numbers)
        prompt = tuple(random.Random(number).choices(range(5, 200), k=prompt_tokens))
        request = replace(ask(prompt, max_tokens=reply_tokens), tenant=tenant, **fields)
        sequence = submit(self.engine, request, f"{tenant.name} {number}")
        self.sent[sequence] = request
        return sequence

    def keep_open(self, tenant, requests, **lengths):
        self._clients += [[self.send(tenant, **lengths), lengths] for _ in range(requests)]

    def step(self, steps=1):
        """Returns how long the steps took."""
        began = self.now
        for _ in range(steps):
            self.engine.step()
            self.now += self.engine.runner.costs.seconds(PassSize(sum(self.batches[-1].values()), 0, 0))
            for client in self._clients:
                if client[0].finish_reason:
                    client[0] = self.send(client[0].tenant, **client[1])
        return self.now - began

    def first_token_s(self, tenant, prompt_tokens):
        """For a request that arrives just as a step begins."""
        waited_s = self.step()
        sequence = self.send(tenant, prompt_tokens)
        while not sequence.output_tokens:
            waited_s += self.step()
        return waited_s

    def tokens_by_tenant(self, steps):
        self.step(steps)
        tokens = Counter()
        for batch in self.batches[-steps:]:
            for name, number in batch.items():
                tokens[name.split()[0]] += number
        return tokens


@pytest.mark.parametrize("prompt_tokens", [4, 100])
@pytest.mark.parametrize(
    ("flood", "settings"),
    [
        pytest.param({"prompt_tokens": 500, "reply_tokens": 2}, {}, id="long prompts"),
        pytest.param({"prompt_tokens": 2, "reply_tokens": 500}, {"max_sequences": 32}, id="every place"),
        pytest.param({"prompt_tokens": 60, "reply_tokens": 90}, {"pages": 20}, id="every page"),
    ],
)
def test_a_flood_does_not_double_the_wait_of_a_better_priority(tiny, flood, settings, prompt_tokens):
    quiet = Replica(tiny, **settings)
    quiet.keep_open(BATCH, 1, prompt_tokens=2, reply_tokens=20)
    quiet.step()
    flooded = Replica(tiny, **settings)
    flooded.keep_open(BATCH, 40, **flood, priority=-5)
    flooded.step(3)
    flooded.first_token_s(URGENT, prompt_tokens)
    worst_s = max(flooded.first_token_s(URGENT, prompt_tokens) for _ in range(8))
    assert worst_s <= 1.5 * quiet.first_token_s(URGENT, prompt_tokens)
    assert flooded.tokens_by_tenant(5)["batch"] >= 5


def test_steps_are_short_only_while_a_better_priority_is_expected(tiny):
    replica = Replica(tiny)
    replica.send(NO_TENANT)  # as a server's own request at its start
    replica.step()
    replica.keep_open(BATCH, 4, prompt_tokens=500)
    replica.keep_open(PEER, 1, prompt_tokens=30)
    assert replica.tokens_by_tenant(3).total() > 900
    replica.first_token_s(URGENT, 20)
    assert replica.tokens_by_tenant(3).total() < 60
    replica.now += EXPECTED_S
    assert replica.tokens_by_tenant(3).total() > 900


def test_in_short_steps_the_draft_too_reads_a_prompt_in_small_chunks(tiny):
    replica = Replica(tiny, draft=tiny.draft)
    replica.engine.set_policy(fixed(2))
    draft_passes = watch_draft(replica.engine)
    sequence = replica.send(BATCH, 300, reply_tokens=40)
    replica.first_token_s(URGENT, 60)
    while replica.engine.busy:
        replica.step()
    assert max(draft_passes) < 150 and sum(draft_passes) > 300 and sequence.accepted


def test_one_tenant_gets_the_steps_that_requests_without_one_get(tiny):
    steps = []
    for tenant in (NO_TENANT, BATCH):
        replica = Replica(tiny, pages=60, max_sequences=6)
        replica.keep_open(tenant, 9, prompt_tokens=150, reply_tokens=8)
        replica.step(20)
        steps.append([{name.split()[-1]: tokens for name, tokens in batch.items()} for batch in replica.batches])
    assert steps[0] == steps[1]


@pytest.mark.parametrize(
    ("lengths", "settings", "outranked"),
    [
        pytest.param({"prompt_tokens": 4, "reply_tokens": 200}, {"max_sequences": 8}, False, id="places"),
        pytest.param({"prompt_tokens": 100, "reply_tokens": 20}, {"pages": 40}, False, id="pages"),
        pytest.param({"prompt_tokens": 200}, {"max_tokens": 64}, False, id="prefill"),
        pytest.param({"prompt_tokens": 4, "reply_tokens": 200}, {}, True, id="short steps"),
    ],
)
def test_peers_get_equal_shares_however_many_requests_they_send(tiny, lengths, settings, outranked):
    replica = Replica(tiny, **settings)
    replica.keep_open(BATCH, 50, **lengths, priority=-5)
    replica.step(5)
    replica.keep_open(PEER, 10, **lengths)
    if outranked:
        replica.send(URGENT, 4)
    replica.step(75 if outranked else 10)
    tokens = replica.tokens_by_tenant(60)
    assert tokens["other"] == pytest.approx(tokens["batch"], rel=0.2)


def test_more_tenants_than_places_take_turns(tiny):
    replica = Replica(tiny, max_sequences=2)
    for number in range(5):
        replica.keep_open(Tenant(f"t{number}"), 3 + number, prompt_tokens=4, reply_tokens=4)
    tokens = replica.tokens_by_tenant(100)
    assert len(tokens) == 5 and max(tokens.values()) - min(tokens.values()) <= 14


def test_a_requests_own_priority_orders_its_tenants_requests(tiny):
    replica = Replica(tiny, max_sequences=1)
    sequences = [replica.send(BATCH, priority=-9), replica.send(URGENT, priority=5), replica.send(URGENT, priority=4)]
    replica.step(3)
    assert [next(iter(batch)) for batch in replica.batches] == [each.id for each in reversed(sequences)]


def test_each_tenant_has_a_queue_of_its_own(tiny):
    replica = Replica(tiny, max_sequences=1)
    replica.send(URGENT, reply_tokens=9)
    *_, flooding = [replica.send(BATCH) for _ in range(3)]
    urgent = replica.send(URGENT)
    replica.step()
    assert replica.engine.scheduler.overflows(flooding, max_queue=2)
    assert not replica.engine.scheduler.overflows(urgent, max_queue=2)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return {name: str(save_adapter(folder / name, tiny.target, seed=seed)) for seed, name in enumerate("abc")}


def test_a_better_priority_takes_the_slot_of_an_adapter_in_use(tiny, adapters):
    replica = Replica(tiny, adapters=adapters, adapter_slots=1)
    batch_job = replica.send(BATCH, reply_tokens=12, model="a")
    replica.step(4)
    urgent = replica.send(URGENT, model="b")
    replica.step()
    assert urgent.finish_reason
    while replica.engine.busy:
        replica.step()
    assert tuple(batch_job.tokens[20:]) == solo(replica.engine, [replica.sent[batch_job]])[0].tokens


def test_a_better_priority_takes_the_slot_that_only_worse_ones_use_however_many_they_are(tiny, adapters):
    replica = Replica(tiny, adapters=adapters, adapter_slots=2)
    replica.keep_open(URGENT, 1, reply_tokens=50, model="a")
    replica.keep_open(BATCH, 3, reply_tokens=50, model="b")
    replica.step()
    urgent = replica.send(URGENT, model="c")
    replica.step()
    assert urgent.finish_reason


def test_a_requests_own_priority_keeps_no_peer_from_an_adapters_slot(tiny, adapters):
    replica = Replica(tiny, adapters=adapters, adapter_slots=1)
    for _ in range(2):  # Their replies end in different steps, so that one always holds the slot.
        replica.keep_open(BATCH, 1, reply_tokens=4, model="a", priority=-9)
        replica.step()
    replica.send(BATCH, model="c")
    peer = replica.send(PEER, model="b")
    replica.step(4)
    assert peer.finish_reason


def keep_busy(replica, tenant, steps, **fields):
    """Takes all the prefill of these steps with the tenant's requests, whose priority is 0."""
    for _ in range(steps):
        replica.send(tenant, 64, **fields)
        replica.step()


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("own_claim", [False, True])
def test_a_request_that_its_tenant_starves_keeps_no_peer_from_its_slot(tiny, adapters, has_begun, own_claim):
    replica = Replica(tiny, adapters=adapters, adapter_slots=1, max_tokens=32)
    holder = replica.send(BATCH, 60, reply_tokens=2, model="a", priority=1)
    replica.step(int(has_begun))
    if own_claim:
        replica.send(BATCH, model="c", priority=1)
    keep_busy(replica, BATCH, 3)
    assert holder.adapter_slot and bool(holder.kv.computed) == has_begun and not holder.output_tokens
    peer = replica.send(PEER, model="b")
    keep_busy(replica, BATCH, 12)
    assert peer.finish_reason
    while replica.engine.busy:
        replica.step()
    assert replica.engine.pool.free == replica.engine.pool.pages
    assert tuple(holder.tokens[60:]) == solo(replica.engine, [replica.sent[holder]])[0].tokens


def test_requests_that_their_tenants_starve_leave_the_slot_alone_and_to_others(tiny, adapters):
    replica = Replica(tiny, adapters=adapters, adapter_slots=1, max_tokens=32)
    starved = [replica.send(BATCH, model="a", priority=1), replica.send(PEER, model="b", priority=1)]
    holders = []
    for _ in range(8):
        replica.send(PEER, 64)
        keep_busy(replica, BATCH, 1)
        holders.append([each for each in starved if each.id in replica.engine.scheduler.sequences])
    assert holders == [starved[:1]] + [starved[1:]] * 7
    third = replica.send(Tenant("third", BATCH.priority), model="c")
    replica.step(4)
    assert third.finish_reason and not any(each.output_tokens for each in starved)


def test_peers_whose_urgent_requests_alternate_read_their_prompts_once(tiny, adapters):
    replica = Replica(tiny, adapters=adapters, adapter_slots=1, max_tokens=32, prefix_caching=False)
    long = [replica.send(BATCH, 150, model="a", priority=1), replica.send(PEER, 150, model="b", priority=1)]
    for tenant in [BATCH, PEER] * 6:
        replica.step(2)
        replica.send(tenant, 32)
    for sequence in long:
        assert sequence.finish_reason and sum(batch.get(sequence.id, 0) for batch in replica.batches) == 150


@pytest.mark.parametrize("seed", range(3))
def test_preemption_between_tenants_changes_no_reply_and_leaks_nothing(tiny, seed):
    rng = random.Random(seed)
    replica = Replica(tiny, pages=24, draft=tiny.draft, max_sequences=4, prefix_caching=bool(seed))
    engine = replica.engine
    engine.set_policy(fixed(2))
    for number in range(14):
        tenant = rng.choice([URGENT, NO_TENANT, BATCH, BATCH, PEER])
        sequence = replica.send(tenant, rng.randint(1, 90), rng.randint(1, 20), priority=rng.randint(0, 1))
        for index, request in enumerate(choices(replica.sent[sequence], rng.choice([0, 0, 2]))):
            replica.sent[submit(engine, request, f"choice {number} {index}")] = request
        if rng.random() < 0.15:
            engine.abort(sequence.id)
            del replica.sent[sequence]
        if engine.busy:
            replica.step()
    while engine.busy:
        replica.step()
        assert replica.batches[-1]
    assert engine.stats.preemptions and engine.pool.free == engine.pool.pages
    alone = solo(engine, [replace(request, tenant=URGENT, cache_salt="alone") for request in replica.sent.values()])
    assert [tuple(each.tokens[each.prompt_tokens :]) for each in replica.sent] == [reply.tokens for reply in alone]
