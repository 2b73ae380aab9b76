"""Scrapes of `/metrics`, against real servers on loopback."""

import asyncio
import time
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from specfleet_api import metrics
from specfleet_api.policy import Mode, Policy
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.runtimes.pages import parse_specfleet
from specfleet_operator.runtimes.reading import Reading, ReplicaLoad, SpeculationCounts, Traffic

GAUGES = {metrics.KV_USAGE: 0.5, metrics.RUNNING: 3, metrics.WAITING: 1, metrics.LEVEL_COST: 0.07}
COUNTERS = {metrics.TRIALS: 100, metrics.HITS: 80, metrics.DECODE_SECONDS: 2, metrics.PLAIN_SECONDS: 5}
A, B, C = (Pod(f"pod-{i}", uid=str(i), ip=f"127.0.0.{i}") for i in (1, 2, 3))


def page(changes=None):
    registry = CollectorRegistry()
    model = 'a "model" {x=1}\nname'
    for name, value in (GAUGES | COUNTERS | (changes or {})).items():
        if value is not None:
            (Gauge if name in GAUGES else Counter)(name, "", ["model_name"], registry=registry).labels(model).inc(value)
    labels = {"model_name": model, "mode": "adaptive", "k": "0", "probe": "true", "lookup": "true"}
    Gauge(metrics.POLICY, "", list(labels), registry=registry).labels(**labels).set(1)
    return generate_latest(registry).decode()


def test_a_page_is_read():
    assert parse_specfleet(page()) == Reading(
        ReplicaLoad(0.5, 3, 1), SpeculationCounts(100, 80, 2, 5), 0.07, Policy(Mode.ADAPTIVE, 0, probe=True)
    )


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), -1])
def test_an_unusable_value_is_unknown_and_named(value):
    reading = parse_specfleet(page({metrics.KV_USAGE: value}))
    assert (reading.load, reading.work) == (None, SpeculationCounts(100, 80, 2, 5))
    assert metrics.KV_USAGE in reading.problem


@pytest.fixture
async def served(request):
    """A scraper, and what each address answers: a page, or a handler. A parameter is the scraper's timeout."""
    timeout_s = getattr(request, "param", 30)
    answers = {}

    async def handle(request):
        answer = answers[request.url.host]
        return web.Response(text=answer) if isinstance(answer, str) else await answer()

    app = web.Application()
    app.router.add_get("/{path}", handle)
    runner = web.AppRunner(app, handler_cancellation=True)
    port = 0
    await runner.setup()
    for each in (A, B, C):
        await web.TCPSite(runner, each.ip, port).start()
        port = runner.addresses[0][1]
    async with aiohttp.ClientSession() as session:
        yield Scraper(session, timeout_s, port=port), answers
    await runner.cleanup()


async def test_a_pod_with_an_ipv6_address_is_scraped():
    async def handle(_):
        return web.Response(text=page())

    app = web.Application()
    app.router.add_get("/metrics", handle)
    async with TestServer(app, host="::1") as server, aiohttp.ClientSession() as session:
        (scraped,) = await Scraper(session, timeout_s=30, port=server.port).scrape([replace(A, ip="::1")])
    assert scraped.reading.load == ReplicaLoad(0.5, 3, 1)


async def test_counters_become_growth_and_a_reset_is_no_rate(served):
    scraper, answers = served

    async def read(trials, hits, restarts=0):
        answers[A.ip] = page({metrics.TRIALS: trials, metrics.HITS: hits})
        (scraped,) = await scraper.scrape([replace(A, restarts=restarts)])
        return scraped.reading.work, scraped.reading.problem

    assert await read(100, 80) == (None, None)
    assert await read(150, 90) == (SpeculationCounts(50, 10), None)
    assert await read(160, None) == (None, f"no usable value for {metrics.HITS}")
    assert await read(170, 95) == (SpeculationCounts(20, 5), None)
    assert await read(10, 5) == (None, "its counters were reset")
    assert await read(900, 6, restarts=1) == (None, "its counters were reset")
    assert await read(910, 16, restarts=1) == (SpeculationCounts(10, 10), None)


async def hang():
    await asyncio.Event().wait()


async def redirect():
    raise web.HTTPFound("/elsewhere")


async def test_a_failed_scrape_tells_how_long_ago_the_savings_counters_were_read(served):
    scraper, answers = served
    counting = page(dict.fromkeys((metrics.BUSY_SECONDS, metrics.SAVED_SECONDS, metrics.SPENT_SECONDS), 1))
    answers |= {A.ip: counting, B.ip: page()}
    assert [each.savings_read_ago_s for each in await scraper.scrape([A, B])] == [None, None]
    began = time.monotonic()
    await scraper.scrape([A, B])
    ended = time.monotonic()
    answers |= {A.ip: redirect, B.ip: redirect}
    for _ in range(2):
        least_s = time.monotonic() - ended
        with_counters, without = await scraper.scrape([A, B])
        assert least_s <= with_counters.savings_read_ago_s <= time.monotonic() - began
        assert without.savings_read_ago_s is None


@pytest.mark.parametrize(
    ("served", "answer", "problem"),
    [
        (4, hang, "did not answer"),
        (30, redirect, "status 302"),
        (30, "#" * (2 << 20), "over 1 MiB"),
        (30, f"{metrics.TRIALS} many\n", "cannot read"),
        (30, f'{metrics.TRIALS}{{a="\n', "cannot read"),
        (30, "<html>", "no usable value"),
    ],
    indirect=["served"],
    ids=["hangs", "redirects", "huge", "not a number", "cut short", "not metrics"],
)
async def test_one_bad_pod_of_three_leaves_the_others_read(served, answer, problem):
    scraper, answers = served
    answers |= {A.ip: answer, B.ip: page(), C.ip: page()}
    bad, *good = await scraper.scrape([A, B, C])
    assert problem in bad.reading.problem
    assert bad.reading.load is None
    assert [each.reading.load for each in good] == [ReplicaLoad(0.5, 3, 1)] * 2


def traffic_page(requests, slow=0.0):
    registry = CollectorRegistry()
    model = 'x",le="7"} 9\n'
    Counter(metrics.GENERATION_TOKENS, "", registry=registry).inc(10 * requests)
    Counter(metrics.PREEMPTIONS, "", registry=registry)
    Counter(metrics.REFUSED, "", registry=registry).inc(requests)
    finished = Counter(metrics.REQUEST_SUCCESS, "", ["finished_reason"], registry=registry)
    levels = Counter(metrics.TRIALS_PER_POSITION, "", ["model_name", "position"], registry=registry)
    latency = Histogram(metrics.TIME_TO_FIRST_TOKEN, "", ["model_name"], registry=registry, buckets=(0.5, 2, 10))
    for position in range(12):
        levels.labels(model, str(position)).inc(requests * (12 - position))
    for index in range(requests):
        finished.labels(("stop", "length")[index % 2]).inc()
        latency.labels(model).observe(slow * index)
    return page() + generate_latest(registry).decode()


async def test_requests_latencies_and_depth_counts_become_growth(served):
    scraper, answers = served
    readings = []
    for text in (traffic_page(2, 1), traffic_page(5, 1), traffic_page(1)):
        answers[A.ip] = text
        readings += [each.reading for each in await scraper.scrape([A])]
    first, grown, reset = readings
    assert (first.traffic, first.levels, reset.traffic, reset.levels) == (None,) * 4
    assert grown.levels == tuple(range(36, 0, -3))
    assert grown.traffic.seconds > 0
    buckets = {0.5: 0, 2: 1, 10: 2, float("inf"): 0}
    assert replace(grown.traffic, seconds=0) == Traffic(0, 6, 3, 30, 0, buckets, first_token_s=9)


@pytest.mark.parametrize("value", ["NaN", "-1", "many"])
def test_a_histogram_with_an_unusable_bucket_is_unknown(value):
    text = traffic_page(2) + f'{metrics.TIME_TO_FIRST_TOKEN}_bucket{{le="20"}} {value}\n'
    assert parse_specfleet(text).traffic.first_token == {}


@pytest.mark.parametrize(("buckets", "read"), [(128, 128), (129, 0)])
def test_a_histogram_with_too_many_buckets_is_unknown(buckets, read):
    more = (f'{metrics.TIME_TO_FIRST_TOKEN}_bucket{{le="{bound}"}} 2\n' for bound in range(20, 20 + buckets - 4))
    assert len(parse_specfleet(traffic_page(2) + "".join(more)).traffic.first_token) == read


async def test_of_a_pod_that_is_not_ready_only_the_score_counts_and_silence_is_no_problem(served):
    scraper, answers = served

    async def loading():
        return web.Response(status=503)

    answers[A.ip] = f"{page()}{metrics.BITS_PER_BYTE} 6.5\n{metrics.WITHHELD} 1\n"
    answers[B.ip] = loading
    scraped = await scraper.scrape([replace(A, ready=False), replace(B, ready=False)])
    assert [each.reading for each in scraped] == [Reading(bits_per_byte=6.5, withheld=True), Reading()]
