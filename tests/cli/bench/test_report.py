from xml.etree import ElementTree

import pytest

from specfleet_api import metrics
from specfleet_cli.bench.load import LoadRun
from specfleet_cli.bench.plot import line_plot
from specfleet_cli.bench.prompts import Prompt
from specfleet_cli.bench.report import LevelResult, Load, Percentiles
from specfleet_cli.bench.request import RequestResult
from specfleet_cli.bench.speculation import SpeculationStats, stats_between


def vllm(scale):
    """Two engines. In each, 10 requests take 100 steps, of which 50 draft 4 tokens and have 3 accepted."""
    counts = {
        metrics.GENERATION_TOKENS: 260,
        metrics.REQUEST_SUCCESS: 10,
        metrics.DRAFTS: 50,
        metrics.DRAFT_TOKENS: 200,
        metrics.ACCEPTED_TOKENS: 150,
        metrics.ACCEPTED_PER_POSITION: 150,
    }
    return "".join(f'{name}{{engine="{n}"}} {count * scale}\n' for name, count in counts.items() for n in (0, 1))


def test_steps_that_draft_nothing_count_as_steps():
    assert stats_between(vllm(1), vllm(3)) == SpeculationStats(None, 0.75, 2.5)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("", vllm(2)),
        (vllm(1), ""),
        (vllm(2), vllm(1)),
        (vllm(1), vllm(1)),
        (vllm(1), vllm(float("nan"))),
        ("<html>", f"{metrics.HITS}{{oops"),
        (f"{metrics.GENERATION_TOKENS} 1", f"{metrics.GENERATION_TOKENS} 9"),
    ],
)
def test_speculation_is_unknown_without_sound_counts(before, after):
    assert stats_between(before, after) == SpeculationStats(None, None, None)


def test_a_level_leaves_failures_out_of_its_latencies():
    good = [RequestResult(Prompt("a"), 0, n, n + 2, 200, prompt_tokens=3, output_tokens=5) for n in range(101)]
    bad = [RequestResult(Prompt("a"), 0, 900, 1000, 1010, error="HTTP 500: oops")] * 2
    level = LevelResult.of(Load(concurrency=1), LoadRun(good + bad), SpeculationStats())
    assert (level.ttft_s, level.tpot_s) == (Percentiles(50, 95, 99), Percentiles(0.5, 0.5, 0.5))
    assert (level.requests, level.failed, level.errors) == (103, 2, {"HTTP 500: oops": 2})
    assert (level.prompt_tokens, level.output_tokens, level.tokens_per_s) == (303, 505, 0.5)


def test_a_plot_is_a_repeatable_svg_file_whose_labels_are_literal():
    label = r"_<b>&$\oops$ 模型"

    def plot():
        series = {label: [(1, 2.0), (8, None)], "other": [(1, 1.0)]}
        return line_plot(series, title=label, x_label=label, y_label=label, log_x=True, baseline=1)

    texts = [node.text for node in ElementTree.fromstring(plot()).iter("{http://www.w3.org/2000/svg}text")]
    assert texts.count(label) == 4
    assert plot() == plot()
