"""What is particular to DFlash: all depths come from one pass, whose cost decides whether it runs."""

import json

import pytest
import torch

from specfleet_engine.executor.cost_model import PassSize
from tests.engine.speculation.heads.support import check_head, check_predictions, serve, unseen, watch_predictions
from tests.support.costs import assume_costs
from tests.support.engine import adaptive, ask, fixed, run
from tests.support.head_training import DFlash

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def engine(trained):
    return serve(trained, trained.folders["dflash"])


def watch_blocks(engine):
    """A list that gains the number of blocks in each of the draft's passes."""
    passes = []
    runner = engine.speculator.draft.runner
    predict = runner.predict

    def recording(blocks, *arguments, **options):
        passes.append(len(blocks.sizes))
        return predict(blocks, *arguments, **options)

    runner.predict = recording
    return passes


def test_one_pass_a_step_drafts_every_depth(trained, engine):
    passes = watch_blocks(engine)
    run(engine, unseen(1, max_tokens=40), fixed(3))
    assert len(passes) == engine.stats.drafts and engine.stats.accepted_per_position[2]
    plain_pass = PassSize(1, 0, 0)
    assert engine.speculator.draft.chain_seconds(plain_pass, 3) == engine.speculator.draft.chain_seconds(plain_pass, 1)


def test_blocks_that_do_not_fit_one_pass_take_several(trained):
    engine = serve(trained, trained.folders["dflash"], max_tokens=16)
    passes = watch_blocks(engine)
    seen = watch_predictions(engine)
    requests = unseen(6)
    assert run(engine, requests, fixed(1)) == run(trained.plain, requests)
    assert any(passes[step : step + 2] == [4, 2] for step in range(len(passes)))
    check_predictions(trained.teacher, trained.heads["dflash"], seen)


@pytest.mark.parametrize(("draft_s", "pays"), [(0.003, True), (0.3, False)])
def test_a_block_runs_only_if_it_is_expected_to_pay(trained, engine, draft_s, pays):
    assume_costs(engine, draft_s=draft_s)
    requests = unseen(2)
    assert run(engine, requests, adaptive(3, lookup=False)) == run(trained.plain, requests)
    assert bool(engine.stats.accepted_tokens) == pays


def test_a_large_batch_gets_only_the_blocks_that_its_pass_has_room_to_verify(trained, engine):
    assume_costs(engine, free_tokens=20, draft_s=0.003)
    passes = watch_blocks(engine)
    run(engine, unseen(16), adaptive(3, lookup=False))
    assert 0 < passes[0] < 16


def test_a_block_is_cut_at_the_models_length(trained, tmp_path):
    engine = serve(trained, DFlash(trained.teacher, block_size=16).save(tmp_path), max_model_len=24)
    requests = unseen(1, max_tokens=20)
    assert run(engine, requests, fixed(15)) == run(trained.plain, requests)
    assert engine.stats.trials > 15


def test_a_second_request_takes_the_drafts_kv_from_the_prefix_cache(trained, tmp_path):
    head = DFlash(trained.teacher, windows=[None] * 8)  # so that its pages hold as few tokens as the target's
    engine = serve(trained, head.save(tmp_path))
    (request,) = unseen(1, length=40, max_tokens=4)
    run(engine, [request], fixed(3))
    cache = engine.speculator.draft.cache
    advance = cache.advance
    starts = []
    cache.advance = lambda *arguments, **options: starts.append(known := advance(*arguments, **options)) or known
    seen = watch_predictions(engine)
    run(engine, [ask((*request.prompt, 7, 8), max_tokens=4)], fixed(3))
    assert starts[0].start == 32
    check_predictions(trained.teacher, head, seen)


def test_a_probe_counts_the_trials_that_drafting_would_have_had(trained, engine):
    (request,) = unseen(1, max_tokens=60)
    engine.speculator.draft.probe_timer.clock = lambda: 0  # so the first probe is the only one
    (reply,) = run(engine, [request], adaptive(0, probe=True, lookup=False))
    ids = torch.tensor([[*request.prompt, *reply.tokens]])
    guesses = [logits[0].argmax(1) for logits in trained.heads["dflash"](trained.teacher.states(ids), ids)]
    hits = []
    anchor = len(request.prompt) - 1
    while len(hits) < engine.stats.trials:
        for depth, guess in enumerate(guesses, 1):
            hits.append(bool(guess[anchor - 1] == ids[0, anchor + depth]))
            if not hits[-1]:
                break
        anchor += depth
    assert engine.stats.trials > 8 and not engine.stats.drafts
    assert engine.stats.hits == sum(hits[: engine.stats.trials]) > 0
    assert engine.pool.free == engine.pool.pages


def test_a_grammar_steers_every_depth_of_an_untrained_draft(trained, tmp_path):
    head = DFlash(trained.teacher)
    steered = ask("a", schema=json.dumps({"const": "every token is forced"}), max_tokens=20)
    free = ask("b", max_tokens=8)
    seen = check_head(trained, head, head.save(tmp_path), requests=[free])
    engine = serve(trained, str(tmp_path))
    mixed = watch_predictions(engine)
    assert run(engine, [steered, free], fixed(4)) == run(trained.plain, [steered, free])
    start = seen[0][0][:1]
    check_predictions(trained.teacher, head, [each for each in mixed if each[0][:1] == start])
    certain = [
        choices.probabilities[0] > 0.99 for known, path, choices in mixed if known[:1] != start and len(path) == 3
    ]
    assert certain and all(certain)
