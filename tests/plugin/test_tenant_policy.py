"""The policy for tenants, over a small simulation of vLLM's scheduler. test_contract.py puts it in the real one."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace

import pytest

from specfleet_store.tenants import NO_TENANT, Tenant
from specfleet_vllm.step_limit import EXPECTED_S, StepLimit
from specfleet_vllm.tenant_policy import Capacity, TenantPlan, TenantPolicy

URGENT = Tenant("chat", -1)
BATCH = Tenant("batch", 10)
PEER = Tenant("other", 10)


@dataclass(eq=False)
class Request:
    request_id: str
    tenant: Tenant
    num_tokens: int
    tokens_to_come: int
    lora_request: object = None
    arrival_time: float = 0
    num_computed_tokens: int = 0
    is_prefill_chunk: bool = True
    spec_token_ids: tuple = ()


class Replica:
    """A step takes 10 ms, and 10 more for every `free_tokens`. A request's KV is reserved whole when it starts."""

    def __init__(self, places=16, kv_tokens=100_000, adapters=0, free_tokens=8, steps_ahead=1):
        self.now = 0.0
        self.capacity = Capacity(places, step_tokens=512, kv_tokens=kv_tokens, adapters=adapters)
        self.limit = StepLimit(steps_ahead, lambda: self.now)
        self.policy = TenantPolicy(self.capacity, self.limit)
        self.running = []
        self.waiting = deque()
        self.preemptions = 0
        self._free_tokens = free_tokens
        self._steps_ahead = steps_ahead
        self._clients = {}
        self._numbers = count()

    def send(self, tenant, prompt_tokens, reply_tokens=1, adapter=0):
        lora = SimpleNamespace(lora_int_id=adapter) if adapter else None
        number = next(self._numbers)
        request = Request(str(number), tenant, prompt_tokens, reply_tokens, lora, arrival_time=number)
        self.policy.on_added(request.request_id, tenant)
        self.waiting.append(request)
        return request

    def keep_open(self, tenant, requests, *lengths):
        self._clients |= {self.send(tenant, *lengths): lengths for _ in range(requests)}

    def step(self):
        """Returns the tokens of each request."""
        plan = TenantPlan(self.capacity.step_tokens, running=self.running, admissible=list(self.waiting))
        if self.policy.is_contended:
            plan = self.policy.plan(self.running, self.waiting, (), is_ready=lambda _: True)
        for victim in plan.victims:
            self.running.remove(victim)
            self.waiting.appendleft(victim)
            victim.num_computed_tokens = 0
            self.preemptions += 1
        assert set(plan.running) == set(self.running)
        batch = {}
        slots = self.capacity.adapters
        for request in [each for each in plan.running if each not in plan.held] + plan.admissible:
            tokens = min(request.num_tokens - request.num_computed_tokens, plan.max_tokens - sum(batch.values()))
            if len({each.lora_request.lora_int_id for each in [*self.running, request] if each.lora_request}) > slots:
                continue
            if not tokens or not (request in self.running or self._start(request)):
                break
            batch[request] = tokens
        self._run(batch, plan)
        return batch

    def _start(self, request):
        if len(self.running) == self.capacity.places:
            return False
        if sum(each.num_tokens + each.tokens_to_come for each in [*self.running, request]) > self.capacity.kv_tokens:
            self.policy.on_refused(request)
            return False
        self.waiting.remove(request)
        self.running.append(request)
        return True

    def _run(self, batch, plan):
        self.policy.on_scheduled({request.request_id: tokens for request, tokens in batch.items()})
        seconds = 0.01 * (1 + sum(batch.values()) / self._free_tokens) if batch else 0
        self.now += seconds
        if batch and plan.is_limited:
            self.limit.on_limited_step(sum(batch.values()), seconds)
        elif batch.keys() & plan.urgent_prompts:
            self.limit.on_urgent_prompt(seconds)
        for request, tokens in batch.items():
            request.num_computed_tokens += tokens
            request.is_prefill_chunk = request.num_computed_tokens < request.num_tokens
            request.num_tokens += not request.is_prefill_chunk
            request.tokens_to_come -= not request.is_prefill_chunk
            if not request.tokens_to_come:
                self.running.remove(request)
                self.policy.on_removed(request.request_id)
                if request in self._clients:
                    self.keep_open(request.tenant, 1, *self._clients.pop(request))

    def first_token_s(self, prompt_tokens):
        """For an urgent request that arrives just as a step begins."""
        began = self.now
        for _ in range(self._steps_ahead):
            self.step()
        request = self.send(URGENT, prompt_tokens)
        while request.tokens_to_come:
            self.step()
        return self.now - began

    def tokens_by_tenant(self, steps):
        tokens = Counter()
        for _ in range(steps):
            for request, number in self.step().items():
                tokens[request.tenant] += number
        return tokens


@pytest.mark.parametrize("steps_ahead", [1, 2])
@pytest.mark.parametrize("free_tokens", [8, 200])
@pytest.mark.parametrize("prompt_tokens", [4, 300])
@pytest.mark.parametrize(("flood", "kv_tokens"), [((900, 2), 100_000), ((2, 900), 100_000), ((100, 100), 1000)])
def test_a_flood_does_not_double_the_wait_of_a_better_priority(
    flood, kv_tokens, prompt_tokens, free_tokens, steps_ahead
):
    quiet, flooded = (Replica(kv_tokens=kv_tokens, free_tokens=free_tokens, steps_ahead=steps_ahead) for _ in range(2))
    quiet.keep_open(BATCH, 1, 1, 100)
    flooded.keep_open(BATCH, 40, *flood)
    flooded.tokens_by_tenant(5)
    flooded.first_token_s(prompt_tokens)
    waits_s = []
    for _ in range(6):
        served = flooded.tokens_by_tenant(10)
        waits_s.append(flooded.first_token_s(prompt_tokens))
    assert max(waits_s) <= 1.7 * quiet.first_token_s(prompt_tokens)
    assert served[BATCH] >= 20


def test_short_steps_grow_to_what_the_machine_does_for_little():
    replica = Replica(free_tokens=200)
    replica.keep_open(BATCH, 8, 900, 1)
    replica.first_token_s(4)
    replica.tokens_by_tenant(30)
    assert 80 <= sum(replica.step().values()) <= 130


def test_vllm_schedules_alone_unless_tenants_compete_or_a_better_one_is_expected():
    replica = Replica()
    replica.send(NO_TENANT, 4)  # as a server's own request at its start
    replica.step()
    replica.keep_open(BATCH, 8, 900, 1)
    assert not replica.policy.is_contended
    replica.first_token_s(4)
    assert replica.policy.is_contended
    replica.now += EXPECTED_S
    assert not replica.policy.is_contended


@pytest.mark.parametrize(
    ("lengths", "settings", "outranked"),
    [
        pytest.param((4, 300), {"places": 8}, False, id="places"),
        pytest.param((100, 20), {"kv_tokens": 800}, False, id="KV"),
        pytest.param((900, 1), {}, False, id="prefill"),
        pytest.param((4, 300), {"places": 64}, True, id="short steps"),
    ],
)
def test_peers_get_equal_shares_however_many_requests_they_send(lengths, settings, outranked):
    replica = Replica(**settings)
    replica.keep_open(BATCH, 50, *lengths)
    replica.tokens_by_tenant(5)
    replica.keep_open(PEER, 10, *lengths)
    if outranked:
        replica.send(URGENT, 4)
    replica.tokens_by_tenant(20)
    preemptions = replica.preemptions
    tokens = replica.tokens_by_tenant(200)
    assert tokens[PEER] == pytest.approx(tokens[BATCH], rel=0.15)
    assert replica.preemptions - preemptions <= 6


def test_a_better_priority_takes_the_slot_of_an_adapter_in_use():
    replica = Replica(adapters=1)
    replica.send(BATCH, 4, 100, adapter=1)
    replica.step()
    replica.send(PEER, 4, adapter=2)
    assert [request.tenant for request in replica.step()] == [BATCH]
    urgent = replica.send(URGENT, 4, 2, adapter=2)
    assert replica.step() == {urgent: 4} and replica.running == [urgent]


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize("own_claim", [False, True])
def test_steady_traffic_keeps_no_peer_from_an_adapters_slot(slots, own_claim):
    replica = Replica(adapters=slots)
    for _ in range(2):  # Their replies end in different steps, so that one always holds each slot.
        for adapter in range(slots):
            replica.keep_open(BATCH, 1, 4, 4, 1 + adapter)
        replica.step()
    if own_claim:
        replica.send(BATCH, 4, adapter=8)
    peer = replica.send(PEER, 4, adapter=9)
    assert replica.tokens_by_tenant(6)[PEER] == 4 and not peer.tokens_to_come
    assert not replica.preemptions


def test_peers_with_steady_traffic_take_turns_in_a_slot():
    replica = Replica(adapters=1)
    replica.keep_open(BATCH, 3, 4, 5, 1)
    replica.keep_open(PEER, 3, 4, 5, 2)
    assert replica.tokens_by_tenant(100) == {BATCH: 240, PEER: 240}


def test_a_slot_that_a_better_priority_uses_is_not_claimed():
    replica = Replica(adapters=1)
    replica.send(URGENT, 4, 100, adapter=1)
    replica.step()
    replica.send(PEER, 4, adapter=2)
    replica.send(BATCH, 4, adapter=1)
    assert replica.tokens_by_tenant(10)[BATCH] == 4


def test_a_request_that_its_tenant_starves_claims_no_slot():
    replica = Replica(adapters=1)
    starved = replica.send(BATCH, 4, adapter=1)
    peer = replica.send(PEER, 4, adapter=2)
    for _ in range(4):
        replica.send(BATCH, 900)
        replica.waiting.rotate()  # as vLLM orders a more urgent request
        replica.step()
    assert starved.tokens_to_come and not peer.tokens_to_come


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("slots", [0, 1, 2])
def test_every_request_ends(seed, slots):
    rng = random.Random(seed)
    replica = Replica(places=rng.choice([1, 2, 5]), kv_tokens=rng.choice([800, 5000]), adapters=slots)
    tenants = [URGENT, NO_TENANT, BATCH, PEER, Tenant("third", 10)]
    for _ in range(30):
        replica.send(rng.choice(tenants), rng.choice([1, 30, 700]), rng.randint(1, 30), slots and rng.randrange(4))
        replica.step()
    for _ in range(5000):
        if replica.running or replica.waiting:
            replica.step()
    assert not (replica.running or replica.waiting or replica.policy.is_contended)
