import pytest

from benchmarks.compare import goals, report
from benchmarks.compare.ratios import Spread, best_of_each_peer, bytes_per_s, close_to_best, paired, spread, toughest
from benchmarks.compare.results import ADAPTIVE, FIXED, PLAIN, RANDOM, SCREENING, Reply, Run, Section

OPTIONS = {"model": "m", "draft": "d", "prompts": "p", "short_tokens": 88, "load_tokens": 32, "levels": [4], "k": 4}


def run(name, round_, rate, peer=None, ttft_s=1.0):
    """Its throughput and its decode rate are both `rate`."""
    return Run(name, peer, round_, 4, 11 / rate, [Reply("chat", 5, 11, ttft_s, 10 / rate)])


def rounds(name, *rates, **options):
    return [run(name, number, rate, **options) for number, rate in enumerate(rates)]


def test_a_ratio_is_the_median_of_pairs_and_not_the_ratio_of_medians():
    assert spread(paired({0: 10, 1: 40, 2: 90, 3: 1}, {0: 10, 1: 10, 2: 30})) == Spread(3, 1, 4, 3)


def test_the_decode_rate_leaves_out_the_first_token_and_replies_of_one_token():
    replies = [Reply("a", 5, 5, 9.0, 2.0), Reply("b", 5, 9, 9.0, 1.0), Reply("c", 5, 1, 9.0, 0.0)]
    assert Run(PLAIN, None, 0, 1, 30.0, replies).decode_rate == pytest.approx(4)


def test_a_step_reads_the_weights_and_every_key_so_far():
    plain = Run(PLAIN, None, 0, 1, 9.0, [Reply("a", 10, 3, 7.0, 2.0)])
    assert bytes_per_s(plain, weight_bytes=1000, token_bytes=10) == (1110 + 1120) / 2


def test_the_toughest_baseline_has_all_its_rounds():
    ours = {0: 4, 1: 4}
    baselines = {"low": {0: 1, 1: 1}, "high": {0: 2, 1: 2}, "once": {0: 9}}
    assert (toughest(ours, baselines), toughest(ours, baselines, lower_wins=True)) == ("high", "low")
    assert toughest(ours, {}) is None


def test_only_a_close_peer_at_its_best_setting_is_repeated():
    runs = [run("a1", 0, 20, "a"), run("a2", 0, 19, "a"), run("b", 0, 16, "b"), run("c", 0, 14, "c"), run(PLAIN, 0, 99)]
    assert set(close_to_best(best_of_each_peer(runs, lambda run: run.throughput), 0.75)) == {"a1", "b"}


def test_the_fastest_peer_need_not_have_the_quickest_first_token():
    runs = rounds(ADAPTIVE, 30, 30, 30, ttft_s=2.2) + rounds("fast", 20, 20, 20, peer="a", ttft_s=4.0)
    runs += [*rounds("quick", 9, 9, 9, peer="b", ttft_s=2.0), run("screened", SCREENING, 99, "c", 0.1)]
    _, speed, *_, wait = goals.single(Section("single", {}, {"temperature": 0.8}, bandwidths=[1.0], runs=runs))
    assert (speed.values[0], speed.verdict) == (pytest.approx(1.5), "yes")
    assert (wait.values[0], wait.verdict) == (pytest.approx(1.1), "no")


def test_each_draft_meets_its_own_better_baseline_in_a_report_from_saved_figures(tmp_path):
    runs = rounds(PLAIN, *[10] * 5) + rounds(FIXED, *[20] * 5) + rounds(ADAPTIVE, 18, 19, 19, 19, 30)
    runs += rounds(FIXED + RANDOM, 5) + rounds(ADAPTIVE + RANDOM, *[9.8] * 5)
    Section("load", {}, OPTIONS, runs=runs, finished=True).save(tmp_path)
    text = report.write([Section.read(tmp_path / "load.json")], tmp_path)
    assert "good draft, against the better baseline (fixed K = 4) | 0.95x (0.90x to 1.50x) | 5 |" in text
    assert "(plain) | 0.98x (0.98x to 0.98x) | 5 | 0.97x | above 1x | yes |" in text
    assert "0.50x (one round)" in text
    assert (tmp_path / report.PLOT).read_text().startswith("<svg")


def test_the_parts_of_a_round_add_up_to_one_run():
    section = Section("single", {}, {})
    for round_, group, seconds in ((0, "a", 1), (0, "b", 3), (1, "a", 2)):
        section.add(Run("ours", None, round_, 1, seconds, [Reply(group, 5, 10, 0.1, seconds)], other_cores=seconds))
    first, second = section.runs
    assert (first.throughput, list(first.group_rates), first.other_cores, second.throughput) == (5, ["a", "b"], 2.5, 5)
