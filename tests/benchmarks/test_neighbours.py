"""The time per output token, on the simulation in which a fifth of the requests have drafts that fail."""

import numpy as np
import pytest

from benchmarks.neighbours import Clock, charged_engine, save_models, serve, traffic
from tests.support.engine import PLAIN, adaptive

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    """Gives the share of requests that miss an objective, and the tokens a second."""
    settings = save_models(tmp_path_factory.mktemp("languages"))

    def simulate(policy, objective_s, prompt_tokens):
        clock = Clock()
        engine = charged_engine(settings, clock, cheap_tokens=128)
        engine.set_policy(policy)
        requests = traffic(0, failing_every=5, prompt_tokens=prompt_tokens)
        outcome = serve(engine, clock, requests, batch=32, measured=50)
        return (np.array(outcome.per_token_s) > objective_s).mean(), outcome.tokens_per_s

    return simulate


@pytest.mark.full
def test_an_objective_just_above_plain_decodings_pace_is_met_and_the_batch_still_gains(simulate):
    misses, rate = simulate(adaptive(time_per_output_token_s=0.088), 0.088, prompt_tokens=16)
    assert misses == 0
    assert simulate(adaptive(), 0.088, prompt_tokens=16)[0] > 0.15
    assert rate > 1.05 * simulate(PLAIN, 0.088, prompt_tokens=16)[1]


def test_drafts_go_on_where_prompts_make_plain_decoding_miss_the_objective(simulate):
    assert simulate(PLAIN, 0.092, prompt_tokens=200)[0] > 0.8
    assert simulate(adaptive(time_per_output_token_s=0.092), 0.092, prompt_tokens=200)[0] < 0.3
