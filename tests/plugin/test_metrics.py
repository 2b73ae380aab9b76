"""The plugin's series, as the operator reads them."""

import os
from unittest import mock

import pytest
from prometheus_client import generate_latest

from specfleet_api import metrics as api_metrics
from specfleet_operator.runtimes.pages import parse_vllm
from specfleet_store.savings import Totals
from specfleet_vllm import metrics
from specfleet_vllm.channel import Channel, Stats
from specfleet_vllm.engine_setup import Setup
from specfleet_vllm.policy import Mode, Policy

DRAFT = {"model": "org/draft", "revision": "", "quantization": "auto"}


@pytest.fixture
def channel():
    with mock.patch.dict(os.environ):
        yield Channel.create(Policy(k=6))


def scrape(channel, setup, draft):
    """The last sample of each series."""
    families = metrics.PluginCollector("chat", channel, setup, draft).collect()
    samples = {sample.name: sample for family in families for sample in family.samples}
    assert {sample.labels.pop("model_name") for sample in samples.values()} == {"chat"}
    return samples


def test_names_and_buckets_are_those_of_the_bundled_engine():
    copied = {name: value for name, value in vars(metrics).items() if name.isupper() and name != "BUCKETS_S"}
    assert copied == {name: getattr(api_metrics, name) for name in copied}


def test_the_schedulers_counts_and_the_policy_appear(channel):
    stats = Stats(trials=9, hits=7, decode_s=2, plain_s=3, level_cost=0.25)
    stats.trials_per_position[3] = 1
    channel.write_stats(stats)
    samples = scrape(channel, Setup(largest_k=4), DRAFT)
    names = (metrics.TRIALS, metrics.HITS, metrics.DECODE_SECONDS, metrics.PLAIN_SECONDS, metrics.LEVEL_COST, metrics.K)
    assert [samples[name].value for name in names] == [9, 7, 2, 3, 0.25, 4]
    assert samples[metrics.TRIALS_PER_POSITION][1:3] == ({"position": "3"}, 1)
    assert samples[metrics.POLICY].labels == {"mode": "adaptive", "k": "6", "probe": "false", "lookup": "true"}
    assert samples[metrics.PLUGIN].labels == {"live": "true", "reason": ""}
    assert samples[metrics.DRAFT].labels == DRAFT
    channel.write_policy(Policy(Mode.DISABLED))
    assert scrape(channel, Setup(largest_k=4), DRAFT)[metrics.K].value == 0


@pytest.mark.parametrize("setup", [Setup(largest_k=0), Setup(largest_k=4, ngram=True)])
def test_without_a_draft_model_k_and_the_counters_are_zero(channel, setup):
    samples = scrape(channel, setup, None)
    assert [samples[name].value for name in (metrics.K, metrics.TRIALS, metrics.TRIALS_PER_POSITION)] == [0, 0, 0]
    assert not {metrics.DRAFT, metrics.LEVEL_COST} & samples.keys()


def test_a_fixed_k_gives_its_reason(channel):
    samples = scrape(channel, Setup(largest_k=2, fixed_because="it has changed"), DRAFT)
    assert samples[metrics.PLUGIN].labels == {"live": "false", "reason": "it has changed"}
    assert metrics.SAVED_SECONDS not in samples


def test_the_operator_reads_each_sources_savings(channel):
    channel.write_stats(Stats(draft_kv_share=0.25, savings=Totals(9, saved_s=[5, 4], spent_s=[3, 1])))
    reading = parse_vllm(generate_latest(metrics.PluginCollector("chat", channel, Setup(largest_k=4), DRAFT)).decode())
    savings = reading.savings
    assert (savings.busy_s, savings.draft_s, savings.lookup_s, reading.draft_kv_share) == (9, 2, 3, 0.25)
