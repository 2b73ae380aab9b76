"""A simulation: the saving that the planner reports, beside the same requests with speculation off."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest

from specfleet_store.baseline import Baseline
from specfleet_vllm.draft_memory import draft_kv_share
from specfleet_vllm.goodput import Drafter
from specfleet_vllm.policy import Mode, Policy
from tests.support.simulated_vllm import ADAPTIVE, CPU, GPU, SimulatedVllm

OFF = Policy(Mode.DISABLED, 0)


def serve(device, policy, *, clients, waves, drafter=Drafter.MODEL, prompt=20, rates=(0.5, 0.95), noise=0.03):
    """Returns the seconds, and the meter's totals. Without `waves`, a new request takes each one's place."""
    rng = random.Random(1)
    requests = [(rng.uniform(*rates), prompt, rng.randint(30, 90)) for _ in range(max(12, 16 * clients))]
    vllm = SimulatedVllm(device, drafter, noise=noise)
    return vllm.serve(requests, clients=clients, waves=waves, policy=policy), vllm.planner.stats.savings


def net_s(totals):
    return [saved_s - spent_s for saved_s, spent_s in zip(totals.saved_s, totals.spent_s, strict=True)]


@pytest.mark.parametrize(
    ("device", "traffic", "error"),
    [
        (CPU, {"clients": 1, "waves": False}, 0.1),
        (GPU, {"clients": 1, "waves": False, "prompt": 600}, 0.1),
        (GPU, {"clients": 4, "waves": False, "prompt": 300}, 0.15),
        (GPU, {"clients": 4, "waves": True}, 0.1),
    ],
    ids=["alone", "long prompts", "mixed steps", "waves"],
)
def test_the_saving_is_near_the_true_one(device, traffic, error):
    seconds, totals = serve(device, ADAPTIVE, **traffic)
    plain_s, _ = serve(device, OFF, noise=0, **traffic)
    assert net_s(totals) == [pytest.approx(plain_s - seconds, rel=error), 0]
    assert totals.busy_s == pytest.approx(seconds)


@pytest.mark.parametrize("waves", [False, True])
def test_plain_decoding_saves_exactly_nothing(waves):
    _, totals = serve(GPU, OFF, clients=2, waves=waves)
    assert totals.saved_s + totals.spent_s == pytest.approx([0] * 4)


def test_a_useless_draft_is_a_loss():
    _, totals = serve(GPU, Policy(Mode.FIXED, 4), clients=1, waves=False, rates=(0, 0))
    assert net_s(totals)[0] < -0.2 * totals.busy_s


def test_a_batch_that_always_drafts_times_a_plain_step_now_and_then():
    vllm = SimulatedVllm(CPU)
    vllm.run(100, requests=4, acceptance=0.9, reply=9000)
    vllm.run(300, requests=4, acceptance=0.9, reply=9000)
    assert 8 <= vllm.lengths.count(0) <= 12


def test_plain_steps_grow_rare():
    baseline = Baseline()
    plain_steps = []
    for step in range(6000):
        baseline.count_drafted_step()
        if baseline.is_due:
            baseline.restart()
            plain_steps.append(step + 1)
    assert plain_steps[:3] == [32, 72, 120]
    assert {later - earlier for earlier, later in pairwise(plain_steps) if earlier > 4000} == {256}


def test_a_timing_that_a_prompt_interrupts_is_not_begun_again_at_once():
    vllm = SimulatedVllm(GPU)
    vllm.run(20, requests=1, acceptance=0.9, reply=9000)
    lengths = []
    for _ in range(60):
        for requests in (2, 1):
            vllm.run(1, requests=requests, acceptance=0.9, prompt=4)
            lengths += vllm.lengths
    assert 1 <= lengths.count(0) <= 6


def test_ngrams_are_credited_to_lookup():
    _, totals = serve(GPU, ADAPTIVE, clients=1, waves=False, drafter=Drafter.NGRAM)
    draft_s, lookup_s = net_s(totals)
    assert draft_s == 0 < lookup_s


def test_the_drafts_kv_share_counts_its_weights_and_its_kv(tmp_path):
    def model(layers):
        sizes = {"get_total_num_hidden_layers": lambda: layers, "get_total_num_kv_heads": lambda: 2}
        dtype = SimpleNamespace(itemsize=2)
        return SimpleNamespace(model=str(tmp_path), dtype=dtype, use_mla=False, get_head_size=lambda: 8, **sizes)

    (tmp_path / "model.safetensors").write_bytes(bytes(64 * 100))
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(method="draft_model", draft_model_config=model(1)),
        model_config=model(3),
        cache_config=SimpleNamespace(cache_dtype="auto", block_size=10),
        load_config=SimpleNamespace(download_dir=None),
    )
    pool = SimpleNamespace(num_blocks=10, kv_cache_groups=[None])
    # A layer takes 64 bytes a token. The pool and the weights are 500 of those, which would hold 500 / 3 tokens.
    assert draft_kv_share(config, pool) == pytest.approx(1 - 100 / (500 / 3))
    assert draft_kv_share(config, SimpleNamespace()) is None
