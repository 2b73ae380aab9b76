"""Sampled output follows the target's distribution, as transformers computes it."""

import functools
import itertools
import math
import random
from collections import Counter
from functools import partial

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specfleet_engine.kernels.sampling import gumbel, noise_key
from specfleet_engine.scheduling.draft_trees import DraftTrees
from tests.support.costs import assume_costs
from tests.support.engine import adaptive, ask, build, fixed, forked, oracle_logits, run, watch_trees
from tests.support.tiny_models import save_model
from tests.support.trees import split_trees

pytestmark = pytest.mark.slow

PROMPT = (5, 6, 7)
TEMPERATURE = 0.9
TOP_K = 4
TOP_P = 0.85
LENGTH = 4
SAMPLES = 4000


@functools.cache
def probabilities(model, tokens):
    scores = oracle_logits(model, list(tokens))[-1:]
    for warper in (TemperatureLogitsWarper(TEMPERATURE), TopKLogitsWarper(TOP_K), TopPLogitsWarper(TOP_P)):
        scores = warper(None, scores)
    return {
        token: probability for token, probability in enumerate(scores[0].double().softmax(0).tolist()) if probability
    }


def p_value(engine, model, policy):
    """Of the joint distribution of whole outputs, with the rarest pooled into one cell."""
    expected = {(): SAMPLES}
    for _ in range(LENGTH):
        expected = {(*o, t): n * p for o, n in expected.items() for t, p in probabilities(model, PROMPT + o).items()}
    requests = [ask(PROMPT, TEMPERATURE, LENGTH, top_k=TOP_K, top_p=TOP_P, seed=seed) for seed in range(SAMPLES)]
    seen = Counter(reply.tokens for reply in run(engine, requests, policy))
    assert set(seen) <= set(expected)
    ordered = sorted(expected, key=expected.get)
    rare = max(5, sum(count < 5 for count in expected.values()))
    cells = [ordered[:rare], *([output] for output in ordered[rare:])]
    return chisquare(
        *([sum(counts[output] for output in cell) for cell in cells] for counts in (seen, expected))
    ).pvalue


@pytest.fixture(scope="module")
def rough_draft(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("rough"), noise=0.02)


@pytest.fixture(scope="module")
def sampler(tiny, rough_draft):
    return build(tiny.target, rough_draft, draft_quantization="none")


def test_speculative_sampling_follows_the_target(tiny, sampler):
    assert p_value(sampler, tiny.target, fixed(2)) > 0.01
    assert 0.2 < sampler.stats.accepted_tokens / sampler.stats.draft_tokens < 0.8


@pytest.mark.parametrize("policy", [adaptive(lookup=False), adaptive(0), adaptive()], ids=["trees", "lookup", "both"])
def test_sampling_on_trees_and_with_lookup_follows_the_target(tiny, rough_draft, policy):
    engine = assume_costs(build(tiny.target, rough_draft, max_sequences=16), free_tokens=256)
    trees = watch_trees(engine)
    assert p_value(engine, tiny.target, policy) > 0.01
    assert SAMPLES / 10 < engine.stats.accepted_tokens < engine.stats.draft_tokens
    assert any(map(forked, trees)) == (policy.k > 0)


def classical(p, q, token, rng):
    if rng.random() < p.get(token, 0) / q[token]:
        return token
    return rng.choices(list(p), [max(0, p[t] - q.get(t, 0)) for t in p])[0]


def resample_from_target(p, q, token, rng):
    return token if rng.random() < p.get(token, 0) / q[token] else rng.choices(list(p), list(p.values()))[0]


def reject_below_one(p, q, token, rng):
    return token if p.get(token, 0) >= q[token] else rng.choices(list(p), list(p.values()))[0]


@pytest.mark.full
@pytest.mark.parametrize(
    ("rule", "exact"), [(classical, True), (resample_from_target, False), (reject_below_one, False)]
)
def test_the_same_check_fails_a_biased_rule(tiny, rough_draft, sampler, monkeypatch, rule, exact):
    verify = sampler.verifier.verify
    rng = random.Random(0)

    def accept_by_rule(batch, trees, sampled, usable):
        sampled = sampled.copy()
        for sequence, root, tree in zip(batch.scheduled_tokens, trees.roots, split_trees(trees), strict=True):
            for node, token in enumerate(tree.tokens[1:]):
                before = (*sequence.tokens, *tree.tokens[1 : node + 1])
                target, draft = (probabilities(model, before) for model in (tiny.target, rough_draft))
                sampled[root + node] = rule(target, draft, token, rng)
        return DraftTrees.accept(trees, sampled, usable)

    def verify_by_rule(batch, trees):
        trees.accept = partial(accept_by_rule, batch, trees)
        return verify(batch, trees)

    monkeypatch.setattr(sampler.verifier, "verify", verify_by_rule)
    p = p_value(sampler, tiny.target, fixed(2))
    assert p > 0.01 if exact else p < 1e-6


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_choices():
    keys = [noise_key(*key) for key in itertools.product(range(3), range(3), range(2))]
    noise = torch.stack([gumbel(key, 50_000, torch.device("cpu")) for key in keys])
    uniform = torch.exp(-torch.exp(-noise))
    assert chisquare(torch.histc(uniform, bins=200, min=0, max=1).tolist()).pvalue > 0.001
    assert (torch.corrcoef(uniform) - torch.eye(len(keys))).abs().max() < 4.5 / math.sqrt(50_000)
