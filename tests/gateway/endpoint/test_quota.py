"""Token rates, on a simulated clock."""

import contextlib
import heapq
import itertools
import random

import pytest

from specfleet_gateway.endpoint.peers import POLL_S
from specfleet_gateway.endpoint.quota import Quotas
from specfleet_gateway.openai.errors import RateLimited

RATE = 60_000


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def limited(clock, rate=RATE):
    quotas = Quotas(clock)
    quotas.configure({"batch": rate, "free": None})
    return quotas


def spend(quotas, tokens, tenant="batch"):
    with quotas.reserve(tenant, tokens) as reservation:
        reservation.used(tokens)


def wait_s(quotas):
    with pytest.raises(RateLimited) as refusal:
        spend(quotas, 1)
    return refusal.value.retry_after_s


def flood(weights, *, max_tokens, latency_s, seconds):
    """The tokens of the requests that pods admit, when 50 a second come and each pod gets its weight of them."""
    rng = random.Random(0)
    clock = Clock()
    pods = [limited(clock) for _ in weights]
    heard = {pair: {} for pair in itertools.permutations(pods, 2)}
    running = []
    total = 0
    for tick in range(seconds * 100):
        clock.now = tick / 100
        while running and running[0][0] <= clock.now:
            _, _, tokens, reservation, stack = heapq.heappop(running)
            reservation.used(tokens)
            stack.close()
        if tick % round(POLL_S * 100) == 0:
            for (reader, other), before in heard.items():
                heard[reader, other] = other.accounts()
                reader.follow(before, heard[reader, other])
        if tick % 2 == 0:
            stack = contextlib.ExitStack()
            with contextlib.suppress(RateLimited):
                reservation = stack.enter_context(rng.choices(pods, weights)[0].reserve("batch", 100 + max_tokens))
                tokens = 100 + rng.randint(1, 200)
                total += tokens
                heapq.heappush(running, (clock.now + latency_s, tick, tokens, reservation, stack))
    return total


@pytest.mark.parametrize("weights", [[1], [1, 1], [1, 0], [9, 1], [1, 1, 1, 1]], ids=str)
@pytest.mark.parametrize(("max_tokens", "latency_s", "seconds"), [(200, 1, 60), (100_000, 1, 60), (200, 20, 180)])
def test_a_flood_gets_the_rate_however_it_is_spread(weights, max_tokens, latency_s, seconds):
    total = flood(weights, max_tokens=max_tokens, latency_s=latency_s, seconds=seconds)
    assert total == pytest.approx(RATE * seconds / 60, rel=0.1)


def test_a_request_larger_than_the_bucket_passes_and_its_debt_is_waited_for():
    clock = Clock()
    quotas = limited(clock)
    spend(quotas, 13_000)
    assert wait_s(quotas) == pytest.approx(10)
    clock.now = 10.01
    spend(quotas, 1000)
    assert wait_s(quotas) == pytest.approx(0.99)


def test_an_idle_tenant_saves_only_a_burst():
    clock = Clock()
    quotas = limited(clock)
    clock.now = 3600
    spend(quotas, 4000)
    assert wait_s(quotas) == pytest.approx(1)


def test_requests_that_arrive_together_pay_in_advance_and_those_that_fail_pay_nothing():
    quotas = limited(Clock())
    with contextlib.ExitStack() as requests:
        for _ in range(3):
            requests.enter_context(quotas.reserve("batch", 1000))
        assert wait_s(quotas) == 0
    assert quotas.accounts()["batch"] == (0, 3000)


def test_a_stream_pays_as_it_goes():
    quotas = limited(Clock())
    with quotas.reserve("batch", 10) as reservation:
        reservation.used(5000)
        assert wait_s(quotas) == pytest.approx(2)


def test_a_new_rate_keeps_the_debt_and_no_rate_is_no_limit():
    quotas = limited(Clock())
    spend(quotas, 13_000)
    spend(quotas, 10**9, "free")
    spend(quotas, 10**9, "free")
    quotas.configure({"batch": 2 * RATE})
    assert wait_s(quotas) == pytest.approx(5)
    quotas.configure({"batch": None})
    spend(quotas, 1)
    assert quotas.accounts() == {}


def test_one_request_with_a_huge_max_tokens_lets_no_burst_pass_unpaid():
    clock = Clock()
    quotas = limited(clock)
    for estimate_tokens in [*[300] * 30, 10**9]:
        clock.now += 1
        with quotas.reserve("batch", estimate_tokens) as reservation:
            reservation.used(300)
    admitted = 0
    with contextlib.ExitStack() as requests, contextlib.suppress(RateLimited):
        while admitted < 1000:
            requests.enter_context(quotas.reserve("batch", 300))
            admitted += 1
    assert admitted == 10
