"""The arithmetic and the order of the vLLM benchmark, without vLLM."""

import json
from dataclasses import dataclass, field
from itertools import cycle, product
from pathlib import Path

import pytest

from benchmarks.vllm_runtime import __main__ as command
from benchmarks.vllm_runtime import report
from benchmarks.vllm_runtime.campaign import Campaign, Plan
from benchmarks.vllm_runtime.estimate import Rehearsal, rehearse
from benchmarks.vllm_runtime.results import (
    FILE,
    Cell,
    Pair,
    PhasePair,
    PhaseRun,
    Results,
    Run,
    best_in_each_phase,
    mean_over_phases,
    mean_over_requests,
)
from benchmarks.vllm_runtime.settings import OURS, PLAIN, Draft, Launcher, Setting, plugin_digest, table_of
from benchmarks.vllm_runtime.traffic import TRACE, Phase, cut_length, mixed, trace_prompts
from benchmarks.vllm_runtime.window import Chunk, Steps, Window
from specfleet_api.metrics import ACCEPTED_TOKENS, DRAFT_TOKENS, DRAFTS, GENERATION_TOKENS, REQUEST_SUCCESS
from specfleet_cli.bench.errors import BenchError
from specfleet_cli.bench.speculation import mean_k_between

GOOD = Cell(Draft.GOOD, 4)
RANDOM = Cell(Draft.RANDOM, 4)
KS = [1, 2, 4, 8]
TABLE = "K by batch size"
# K = 4 wins code at 4 requests, but K = 2 wins that load as a whole. Plain decoding wins at 32.
TIMES_S = {"plain": [4, 2, 4, 2], "K = 1": [4], "K = 2": [2, 3, 2, 3], "K = 4": [1, 3, 4, 3], "K = 8": [5], TABLE: [2]}
PHASES = ["code:4:16", "translation:32:32", "translation:4:16", "code:32:32"]
WHOLE = Plan([Cell(draft, load) for draft in Draft for load in (1, 4, 16, 32)], [*map(Phase.parse, PHASES)], KS)


@dataclass
class Scripted(Rehearsal):
    """Gives each setting the speeds listed under its name, in turn."""

    speeds: dict = field(default_factory=dict)
    timed: list = field(default_factory=list)

    def measure(self, setting, cell, round_):
        super().measure(setting, cell, round_)
        assert len(self.live) <= 2
        self.timed.append((setting.name, round_))
        return Run(next(self.speeds[setting.name]), 1.0)


def campaign(cell, speeds):
    rig = Scripted(20, speeds={name: cycle(values) for name, values in speeds.items()})
    results = Results(workload={})
    Campaign(Plan([cell], [], KS), rig, results, save=lambda: None).run()
    return rig, results


@dataclass
class ScriptedTrace(Rehearsal):
    """Gives each stock setting the times listed under its name, a phase at a time, and ours one second."""

    times_s: dict = field(default_factory=dict)
    played: list = field(default_factory=list)

    def play(self, setting, phases, index):
        assert self.live[setting] >= {phase.clients for phase in phases}, "a load was not warmed up"
        assert len(self.live) == 2
        self.played.append((setting.name, index))
        time_s = 1 if setting.ours else next(self.times_s[setting.name])
        return phase_run(*[time_s] * phases[index].requests)


def trace_campaign(times_s, results=None):
    rig = ScriptedTrace(20, times_s={name: cycle(values) for name, values in times_s.items()})
    results = results or Results(workload={})
    Campaign(Plan([], WHOLE.phases, KS), rig, results, save=lambda: None).run()
    return rig, results


def rehearsed():
    results = Results(workload={"tokens": 20}, trace=PHASES)
    rig = Rehearsal(20)
    Campaign(WHOLE, rig, results, save=lambda: None).run()
    return rig, results


def phase_run(*tpots_s):
    return PhaseRun([*tpots_s], texts=[], mean_k=None, tokens_per_step=None)


@pytest.mark.parametrize("orders", list(product([(0, 1), (1, 0)], repeat=3)))
def test_a_window_holds_the_whole_steps_after_the_batch_has_filled(orders):
    steps = Steps(requests=2)
    steps.add(0, Chunk(1, 1))  # the first request runs alone for two steps
    steps.add(0, Chunk(5, 2))
    for order, (ended_s, tokens) in zip(orders, [(10, (5, 1)), (12, (2, 3)), (15, (4, 1))], strict=True):
        for place, request in enumerate(order):
            assert steps.window(least_tokens=1) is None
            steps.add(request, Chunk(tokens[request], ended_s + place / 8))
    assert steps.window(least_tokens=10) == Window(tokens=10, seconds=5)
    assert steps.window(least_tokens=11) is None


def test_pairs_alternate_after_one_untimed_round_each():
    rig, results = campaign(Cell(Draft.NONE, 4), {OURS: [99], "plain": [100]})
    assert rig.timed == [
        *[(OURS, 0), ("plain", 0)],
        *[(OURS, 1), ("plain", 1), ("plain", 2), (OURS, 2), (OURS, 3), ("plain", 3)],
    ]
    assert results.ratios(Cell(Draft.NONE, 4)) == {"plain": [0.99] * 3}


def test_pairs_on_both_sides_of_the_bar_earn_more():
    _, results = campaign(Cell(Draft.NONE, 4), {OURS: [96, 98], "plain": [100]})
    assert len(results.pairs) == Plan.most_pairs


def test_every_setting_near_the_best_is_paired_and_the_best_counts():
    speeds = {OURS: [100], "plain": [60], "K = 1": [70], "K = 2": [102, 95, 95, 95], "K = 4": [98], "K = 8": [70]}
    _, results = campaign(GOOD, speeds)
    assert results.ratios(GOOD).keys() == {"K = 2", "K = 4"}
    assert results.best_baseline(GOOD) == "K = 4"


def test_the_best_stock_setting_is_paired_however_far_ahead_we_are():
    _, results = campaign(
        GOOD, {OURS: [200], "plain": [60], "K = 1": [70], "K = 2": [90], "K = 4": [80], "K = 8": [70]}
    )
    assert results.ratios(GOOD).keys() == {"K = 2"}


def test_larger_ks_are_skipped_only_past_a_random_drafts_peak():
    speeds = {OURS: [100], "plain": [100], "K = 1": [70], "K = 2": [90], "K = 4": [60], "K = 8": [50]}
    assert campaign(GOOD, speeds)[1].screened_stock(GOOD).keys() == speeds.keys() - {OURS}
    assert campaign(RANDOM, speeds)[1].screened_stock(RANDOM).keys() == {"plain", "K = 1"}


def test_saved_results_resume_and_our_side_can_be_redone(tmp_path):
    rig, results = rehearsed()
    assert max(map(rig.starts.count, rig.starts)) <= 2
    results.save(tmp_path)
    saved = Results.model_validate_json((tmp_path / FILE).read_bytes())
    assert saved == results
    assert rehearse(WHOLE, saved, 20).starts == []
    saved.forget([Cell(Draft.RANDOM, 32)], trace=False, stock_too=False)
    starts = rehearse(WHOLE, saved, 20).starts
    assert set(starts) == {PLAIN, Setting(Draft.RANDOM, ours=True)}


def test_the_default_trace_has_both_kinds_of_traffic_at_both_loads():
    phases = map(Phase.parse, TRACE)
    assert {(phase.group, phase.clients) for phase in phases} == {*product(["code", "translation"], [1, 32])}


def test_the_tables_rows_meet_at_geometric_midpoints():
    assert table_of({32: 0, 4: 4}).table == ((1, 11, 4), (12, 32, 0))
    assert table_of({8: 0, 1: 4, 2: 1}).table == ((1, 1, 4), (2, 4, 1), (5, 8, 0))
    assert table_of({4: 2}).table == ((1, 4, 2),)


def test_the_table_takes_its_ks_from_the_trace_without_screenings():
    _, results = trace_campaign(TIMES_S)
    assert results.table == ((1, 11, 2), (12, 32, 0))
    assert results.screenings == []


def test_a_table_of_equal_ks_is_played():
    _, results = trace_campaign(TIMES_S | {"K = 2": [1]})
    assert results.table == ((1, 11, 2), (12, 32, 2))
    assert TABLE in results.plays


def test_only_settings_near_the_best_so_far_play_again_and_each_starts_once():
    rig, results = trace_campaign(TIMES_S)
    plays = {name: len(plays) for name, plays in results.plays.items()}
    assert plays == {"plain": 3, "K = 1": 1, "K = 2": 3, "K = 4": 3, "K = 8": 1, TABLE: 3}
    assert [setting.name for setting in rig.starts] == [OURS, *TIMES_S]
    assert trace_campaign(TIMES_S, results)[0].starts == []


def test_a_close_first_play_earns_all_the_others():
    _, results = trace_campaign(TIMES_S | {"K = 8": [3] * 4 + [30] * 8})
    assert len(results.plays["K = 8"]) == Plan.pairs


def test_phases_keep_their_order_and_the_first_to_go_alternates():
    rig, _ = trace_campaign(TIMES_S)
    first = rig.played[:16:2]
    assert [index for _, index in first] == [0, 1, 2, 3] * 2
    assert [name for name, _ in first] == [OURS, "plain"] * 2 + ["plain", OURS] * 2


def test_steady_loads_and_the_trace_share_each_servers_start():
    plan = Plan([cell for cell in WHOLE.cells if cell.draft == Draft.GOOD], WHOLE.phases, KS)
    starts = rehearse(plan, Results(workload={}), 20).starts
    assert [setting.name for setting in starts] == [OURS, *TIMES_S]


def test_a_phase_takes_the_median_ratio_over_the_plays():
    plays = [[PhasePair(phase_run(ours), phase_run(theirs))] for ours, theirs in [(1, 8), (2, 2), (4, 6)]]
    results = Results(workload={}, plays={"plain": plays})
    assert results.traces() == {OURS: [phase_run(2)], "plain": [phase_run(3)]}


@pytest.mark.parametrize(("opening_tokens", "length"), [(32, 34), (33, 34), (34, 34), (35, 66)])
def test_a_prompt_ends_two_tokens_past_a_block(opening_tokens, length):
    assert cut_length(opening_tokens) == length


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(*flags):
        monkeypatch.setattr("sys.argv", ["benchmark", "--out", str(tmp_path), *flags])
        return command.load_results(command.parse(), WHOLE)

    return load


@pytest.mark.parametrize("flag", ["--max-k", "--kv-gib"])
def test_results_of_another_workload_are_refused(load, tmp_path, flag):
    load().save(tmp_path)
    load()
    with pytest.raises(BenchError, match=flag):
        load(flag, "3")


def test_results_of_another_plugin_are_only_reported_or_redone(load, tmp_path):
    load().model_copy(update={"plugin_digest": "older"}).save(tmp_path)
    with pytest.raises(BenchError, match="--redo"):
        load()
    assert load("--only").plugin_digest == "older"
    assert load("--redo", "ours").plugin_digest == plugin_digest()


def test_the_digest_follows_the_plugins_source(tmp_path):
    assert plugin_digest() != plugin_digest(tmp_path)
    (tmp_path / "planner.py").write_text("k = 1")
    before = plugin_digest(tmp_path)
    (tmp_path / "planner.py").write_text("k = 2")
    assert plugin_digest(tmp_path) != before


@pytest.mark.parametrize(("builds", "dtype"), [(["avx2"], "float32"), (["avx2", "avx512_bf16"], "bfloat16")])
def test_the_dtype_follows_the_processor(load, monkeypatch, builds, dtype):
    monkeypatch.setattr("benchmarks.command.usable_variants", lambda: builds)
    assert load().workload["dtype"] == dtype


def test_commands_differ_only_in_the_program_and_in_speculation():
    launcher = Launcher(Path("python"), {}, Path("target"), {Draft.GOOD: Path("draft")}, "float32", 1, max_k=8)
    plain = launcher.launch(PLAIN).command
    flags = plain[plain.index("target") :]
    for setting, k in [(Setting(Draft.GOOD, ours=True), 8), (Setting(Draft.GOOD, 2), 2), (table_of({1: 4, 8: 0}), 4)]:
        launch = launcher.launch(setting)
        assert launch.command[-len(flags) - 2 : -2] == flags
        assert json.loads(launch.command[-1])["num_speculative_tokens"] == k
        assert ("specfleet_vllm" in launch.command) == bool(launch.env["PYTHONPATH"]) == setting.ours


def test_the_two_means_weigh_phases_differently():
    phases = [phase_run(1), phase_run(4, 5, 6)]
    assert mean_over_requests(phases) == 4
    assert mean_over_phases(phases) == 3
    assert best_in_each_phase([phases, [phase_run(2), phase_run(3, 3, 3)]]) == [phase_run(1), phase_run(3, 3, 3)]


def test_the_mean_k_counts_the_steps_that_drafted_nothing():
    # One request: a token from prefill, two steps that drafted 4 and kept 3 each, and two plain steps.
    counts = {GENERATION_TOKENS: 11, REQUEST_SUCCESS: 1, DRAFTS: 2, DRAFT_TOKENS: 8, ACCEPTED_TOKENS: 6}
    before = "".join(f"{name} 100\n" for name in counts)
    after = "".join(f"{name} {100 + count}\n" for name, count in counts.items())
    assert mean_k_between(before, after) == 2


def test_prompts_go_round_their_groups():
    by_group = {"code": ["a", "b", "c"], "chat": ["x"]}
    assert mixed(by_group, start=3, count=4) == ["x", "c", "x", "a"]
    phases = [*map(Phase.parse, ["code:1:2", "chat:1:1", "code:2:2"])]
    assert [[prompt.content for prompt in each] for each in trace_prompts(by_group, phases)] == [
        ["a", "b"],
        ["x"],
        ["c", "a"],
    ]


@pytest.mark.parametrize("text", ["code", "poems:1:1", "code:0:1", "code:4:2", "code:1:x"])
def test_a_bad_phase_is_refused(text):
    with pytest.raises(BenchError, match="GROUP:CLIENTS:REQUESTS"):
        Phase.parse(text)


def test_the_report_compares_with_the_best_stock_setting_and_names_a_miss(tmp_path):
    results = Results(
        workload={"tokens": 20},
        pairs=[Pair(GOOD, "K = 2", ours=Run(tokens, 1), theirs=Run(100, 1)) for tokens in (90, 99, 92)],
        trace=["code:1:1", "chat:2:2"],
        plays={
            "plain": [
                [PhasePair(phase_run(0.1), phase_run(0.4)), PhasePair(phase_run(0.4, 0.4), phase_run(busy_s, busy_s))]
                for busy_s in (0.4, 0.3, 0.7)
            ],
            # The machine ran at half its speed during this one.
            "K = 2": [[PhasePair(phase_run(0.2), phase_run(0.2)), PhasePair(phase_run(0.8, 0.8), phase_run(1.4, 1.4))]],
        },
        table=((1, 1, 2), (2, 2, 0)),
    )
    text = report.write(results, tmp_path)
    assert "| 4 | 0.92x (0.90 to 0.99), K = 2 |" in text
    assert "0.920 over 3 pairs **misses** 0.93" in text
    assert "**25.0% lower** than that of the best stock setting (plain)" in text
    assert "| K = 2 | 100 | 700 | 500 | 40.0% lower | 400 | 1 |" in text
    assert "| plain | 400 | 400 | 400 | 25.0% lower | 400 | 3 |" in text
    assert "ours took 0.50 to 0.90 of that setting's time" in text
    assert "| 1 to 1 | 2 |\n| 2 to 2 | 0 |" in text
    assert "2 at once (2)" in (tmp_path / report.PLOT).read_text()
