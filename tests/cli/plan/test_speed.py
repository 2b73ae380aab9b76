import pytest

from tests.support.plan import llama


def speed_at(plan, spec, load, *flags):
    (speed,) = plan(spec, "--gpu=H100", f"--load={load}", *flags)["loads"]
    return speed


def test_one_sequence_is_bound_by_reading_the_weights(plan):
    ceiling = 3350e9 / (2 * 7.5e9)  # an 8B model less its embeddings, in 16 bits
    speed = speed_at(plan, llama(draft=None), 1)
    assert 0.65 * ceiling < speed["plain_tokens_per_s"] < 0.8 * ceiling
    assert (speed["k"], speed["depths"], speed["tokens_per_s"]) == (0, [], speed["plain_tokens_per_s"])


def test_bandwidth_sets_a_quiet_step_and_arithmetic_sets_a_prompt(plan):
    flags = ["--tflops=989"], ["--bandwidth=1675"], ["--tflops=100"]
    usual, narrow, weak = (plan(llama(), "--gpu=H100", "--load=1", *each) for each in flags)
    plain = [each["loads"][0]["plain_tokens_per_s"] for each in (usual, narrow, weak)]
    assert plain[1] < 0.6 * plain[0] and plain[2] == plain[0]
    assert narrow["prompt_tokens_per_s"] == usual["prompt_tokens_per_s"] > 8 * weak["prompt_tokens_per_s"]


def test_load_lowers_the_gain_and_the_best_depth(plan):
    quiet, busy = (speed_at(plan, llama(), load, "--context=128") for load in (1, 256))
    assert quiet["k"] > busy["k"]
    assert quiet["depths"][3]["speedup"] > 1.3 > 1 > busy["depths"][3]["speedup"]
    assert len(quiet["depths"]) == 16 and len(busy["depths"]) == 7  # 256 chains of 8 fill a pass


@pytest.mark.parametrize("k", [1, 4, 16])
def test_at_the_break_even_nothing_is_gained(plan, k):
    acceptance = speed_at(plan, llama(), 16)["depths"][k - 1]["break_even"]
    speedup = speed_at(plan, llama(), 16, f"--acceptance={acceptance}")["depths"][k - 1]["speedup"]
    assert speedup == pytest.approx(1, abs=1e-3)


def test_a_draft_as_costly_as_its_target_never_pays(plan):
    speed = speed_at(plan, llama() | {"draft": {"model": "8b", "quantization": "none"}}, 64, "--acceptance=1")
    assert speed["depths"][7]["break_even"] is None


@pytest.mark.parametrize(
    ("speculation", "k"),
    [
        ({"mode": "Fixed", "k": 12}, 12),
        ({"mode": "Disabled"}, 0),
        ({"fallbackBelow": 0.8}, 0),
        ({"k": 1, "maxK": 2}, 2),
    ],
)
def test_the_mode_chooses_the_depth(plan, speculation, k):
    speed = speed_at(plan, llama(speculation=speculation), 1)
    gain = speed["depths"][k - 1]["speedup"] if k else 1
    assert speed["k"] == k and speed["tokens_per_s"] == pytest.approx(gain * speed["plain_tokens_per_s"])


def test_a_load_that_leaves_no_room_for_the_draft_decodes_plainly(plan):
    speeds = plan(llama(), "--gpu=H100", "--context=8192")["loads"]
    assert speeds[-2]["depths"] and (speeds[-1]["depths"], speeds[-1]["k"]) == ([], 0)


def test_a_mixture_reads_more_experts_for_a_chain(plan):
    dense, mixture = (speed_at(plan, llama(target), 1, "--memory=200Gi") for target in ("8b", "8x7b"))
    assert dense["plain_tokens_per_s"] / mixture["plain_tokens_per_s"] == pytest.approx(13 / 7.5, rel=0.1)
    assert mixture["depths"][3]["break_even"] > dense["depths"][3]["break_even"] + 0.1


def test_ranks_help_less_over_a_network(plan):
    def rate(ranks, nodes, *flags):
        return speed_at(plan, llama("70b", ranks=ranks, nodes=nodes), 16, *flags)["plain_tokens_per_s"]

    assert 2 * rate(4, 1) > rate(8, 1) > rate(4, 1)
    assert rate(8, 1) > rate(8, 2, "--link=400") > rate(8, 2)


def test_a_smaller_kv_format_speeds_up_long_contexts(plan):
    full, fp8 = (speed_at(plan, llama(kvCache={"dtype": kind}), 32, "--context=8192") for kind in ("auto", "fp8"))
    assert fp8["plain_tokens_per_s"] > 1.3 * full["plain_tokens_per_s"]


def test_a_pool_drafts_at_the_speed_of_its_own_device(plan):
    local, alike = (speed_at(plan, llama(pool=pool), 1) for pool in (None, {}))
    slow = speed_at(plan, llama(pool={}), 1, "--draft-gpu=L4")
    assert local["tokens_per_s"] > alike["tokens_per_s"] > slow["tokens_per_s"]
    assert (
        speed_at(plan, llama(pool={"device": "cpu"}), 1)["k"]
        == speed_at(plan, llama(pool={"replicas": 0}), 1)["k"]
        == 0
    )


def test_engines_share_a_workers_kv(plan):
    spec = llama(pool={"kvSize": "1Gi"}, replicas=4)  # 32 sequences of 1,024 tokens at 32Ki a token
    assert plan(spec, "--gpu=H100")["sequences"][0] == {"tokens": 1024, "plain": 256, "speculating": 8}


@pytest.mark.parametrize(
    ("spec", "flags", "hourly"),
    [
        (llama(), ["--gpu=H100"], 3),
        (llama(ranks=4, nodes=2), ["--gpu=H100"], 12),
        (llama(ranks=4, nodes=2, device="cpu"), [], 6),
        (llama(pool={"replicas": 2}, replicas=4), ["--gpu=H100"], 4.5),
        (llama(pool={}, autoscaling={"maxReplicas": 5}), ["--gpu=H100", "--draft-price=1"], 3.2),
    ],
)
def test_an_hours_tokens_cost_an_hour_of_every_device(plan, spec, flags, hourly):
    predicted = plan(spec, "--price=3", *flags)
    speed = predicted["loads"][0]
    for figures, kind in ((speed, ""), (speed, "plain_"), (predicted, "prompt_")):
        millions = 3600 * figures[f"{kind}tokens_per_s"] / 1e6
        assert millions * figures[f"{kind}cost_per_million"] == pytest.approx(hourly)
