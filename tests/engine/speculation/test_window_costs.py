"""Speculation prices only the keys that a sliding window leaves."""

import numpy as np
import pytest

from specfleet_engine.executor.cost_model import CostCurve, LayerWindows
from tests.support.engine import PLAIN, adaptive, ask, build, fixed, run
from tests.support.kernels import some_tokens
from tests.support.tiny_models import MISTRAL, save_model

WINDOW = 16


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("windowed"), **MISTRAL | {"sliding_window": WINDOW})


def test_a_token_attends_to_the_mean_of_what_each_layer_sees():
    layers = [None, 8, 8, 64]
    contexts = [0, 8, 20, 64, 1000]
    expected = [sum(min(context, window or context) for window in layers) // 4 for context in contexts]
    windows = LayerWindows(layers)
    assert windows.attended(np.array(contexts)).tolist() == list(map(windows.attended, contexts)) == expected


def priced_passes(runner):
    """Makes the runner's costs steady, and returns a list that gains each size that is priced or timed."""
    sizes = []
    curve = CostCurve([1, 64], [1, 1], key_share=1e-3, pair_share=1e-3)
    curve.windows = runner.costs.windows
    vars(runner.costs).update(
        vars(curve),
        seconds=lambda size: sizes.append(size) or curve.seconds(size),
        observe=lambda size, _: sizes.append(size),
    )
    return sizes


def test_no_pass_of_the_target_or_the_draft_is_priced_beyond_the_window(windowed):
    engine = build(windowed, windowed, kv_size="2Mi", max_model_len=512)
    target = priced_passes(engine.runner)
    draft = priced_passes(engine.speculator.draft.runner)
    run(engine, [ask(tuple(some_tokens(300, seed)), max_tokens=20) for seed in range(2)], fixed(2))
    run(engine, [ask(tuple(some_tokens(300, seed)), max_tokens=20) for seed in range(2)], adaptive(2))
    assert engine.stats.drafts
    for sizes in (target, draft):
        assert max(size.keys for size in sizes) == 2 * WINDOW
        assert all(size.pairs <= WINDOW * size.tokens for size in sizes)


def test_the_level_cost_prices_a_draft_by_its_own_windows(tiny, windowed):
    engine = build(windowed, tiny.draft, kv_size="2Mi", max_model_len=512)
    draft = priced_passes(engine.speculator.draft.runner)
    run(engine, [ask(tuple(some_tokens(300)), max_tokens=3)], PLAIN)
    assert [size.keys for size in draft] == [301, 302]
