"""Reading pages that were recorded from real vLLM with the plugin."""

import math
import re

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client.parser import text_string_to_metric_families

from specfleet_api import metrics
from specfleet_api.policy import Policy
from specfleet_api.resource import RuntimeName
from specfleet_api.settings import DraftChoice
from specfleet_operator.observe.scrape import Scraper
from specfleet_operator.observe.snapshot import Pod
from specfleet_operator.runtimes.pages import parse_vllm
from tests.support.paths import ROOT

PAGES = ROOT / "tests/fixtures/vllm"
IDLE = (PAGES / "draft-idle.prom").read_text()
BUSY = (PAGES / "draft-busy.prom").read_text()
"""A later scrape of the same process."""


def total(page, name):
    """A metric's sum, by the library's parser."""
    lines = "\n".join(line for line in page.splitlines() if line.startswith(name + "{"))
    return sum(sample.value for family in text_string_to_metric_families(lines) for sample in family.samples)


def with_value(page, series, value):
    edited, count = re.subn(rf"(?m)^({series}.*}}) \S+$", rf"\1 {value}", page)
    assert count == 1
    return edited


def test_a_page_gives_all_that_the_policy_needs():
    reading = parse_vllm(BUSY)
    assert (reading.problem, reading.fixed_because, reading.policy) == (None, None, Policy())
    assert reading.draft == DraftChoice("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (reading.load.running, reading.load.waiting) == (2, 0)
    assert reading.load.kv_usage == total(BUSY, metrics.KV_USAGE) > 0
    assert reading.level_cost == total(BUSY, metrics.LEVEL_COST) > 0
    assert 0 < reading.work.hits <= reading.work.trials == total(BUSY, metrics.TRIALS)
    assert sum(reading.levels) == total(BUSY, metrics.TRIALS_PER_POSITION) > 0


@pytest.mark.parametrize("name", ["plain", "ngram"])
def test_a_pod_without_a_draft_model_gives_its_load_and_no_trials(name):
    reading = parse_vllm((PAGES / f"{name}.prom").read_text())
    assert (reading.problem, reading.draft, reading.level_cost, reading.work.trials) == (None, None, None, 0)
    assert reading.load.running == 2 and reading.traffic.tokens > 0


def test_the_histograms_have_the_bundled_engines_buckets():
    """vLLM's own would put a first token after 110 ms in a bucket that reaches 250 ms."""
    traffic = parse_vllm(BUSY).traffic
    assert list(traffic.first_token) == [*metrics.REQUEST_BUCKETS_S, math.inf]
    assert list(traffic.per_token) == [*metrics.TOKEN_BUCKETS_S, math.inf]
    assert sum(traffic.first_token.values()) == total(BUSY, f"{metrics.TIME_TO_FIRST_TOKEN}_count") > 0
    assert sum(traffic.per_token.values()) == traffic.finished > 0


async def test_two_scrapes_give_the_growth_between_them():
    pages = iter([IDLE, BUSY])

    async def handle(_):
        return web.Response(text=next(pages))

    app = web.Application()
    app.router.add_get("/metrics", handle)
    pod = Pod("a", ip="127.0.0.1", runtime=RuntimeName.VLLM)
    async with TestServer(app, host=pod.ip) as server, aiohttp.ClientSession() as session:
        scraper = Scraper(session, timeout_s=30, port=server.port)
        (first,) = await scraper.scrape([pod])
        (second,) = await scraper.scrape([pod])
    assert (first.reading.work, first.reading.traffic, first.reading.load.running) == (None, None, 0)
    traffic = second.reading.traffic
    assert (traffic.arrived, traffic.finished) == (2, 0)
    assert traffic.tokens == total(BUSY, metrics.GENERATION_TOKENS) - total(IDLE, metrics.GENERATION_TOKENS) > 0
    assert second.reading.work.trials == total(BUSY, metrics.TRIALS) - total(IDLE, metrics.TRIALS)


def test_requests_that_wait_fail_or_are_turned_away_have_arrived():
    page = with_value(BUSY, metrics.WAITING + "{", 5000)
    page = with_value(page, metrics.REQUEST_SUCCESS + '.*"abort"', 30)
    page = with_value(page, metrics.REQUEST_SUCCESS + '.*"error"', 400)
    page = with_value(page, metrics.ADMISSION_REJECTIONS + '.*"max_num_queued_reqs"', 60000)
    before = parse_vllm(BUSY).traffic
    after = parse_vllm(page).traffic
    assert (after.arrived - before.arrived, after.finished - before.finished) == (65430, 430)


def test_several_engines_in_one_pod_are_taken_together():
    second = "\n".join(line.replace('engine="0"', 'engine="1"') for line in IDLE.splitlines() if 'engine="0"' in line)
    busy, idle, both = (parse_vllm(page) for page in (BUSY, IDLE, f"{BUSY}{second}\n"))
    assert (both.load.running, both.load.kv_usage) == (2, busy.load.kv_usage / 2)
    assert both.traffic.tokens == busy.traffic.tokens + idle.traffic.tokens
    assert both.traffic.first_token == {
        bound: count + idle.traffic.first_token[bound] for bound, count in busy.traffic.first_token.items()
    }


def test_a_plugin_that_cannot_change_k_gives_its_reason():
    page = re.sub(r'(?m)live="true"(.*)reason=""', r'live="false"\1reason="Scheduler has no \\"schedule\\""', BUSY)
    assert parse_vllm(page).fixed_because == 'Scheduler has no "schedule"'


def test_vllm_without_the_plugin_gives_its_load_and_no_speculation():
    reading = parse_vllm("\n".join(line for line in BUSY.splitlines() if "specfleet_" not in line))
    assert (reading.work, reading.policy, reading.level_cost, reading.load.running) == (None, None, None, 2)
    assert metrics.PLUGIN in reading.problem


@pytest.mark.parametrize("series", [metrics.REQUEST_SUCCESS + '.*"abort"', metrics.GENERATION_TOKENS + "{"])
def test_one_unusable_series_makes_the_traffic_unknown(series):
    assert parse_vllm(with_value(BUSY, series, "NaN")).traffic is None
