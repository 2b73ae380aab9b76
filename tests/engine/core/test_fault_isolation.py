"""A request that raises in a step fails alone, wherever in the step that is."""

from itertools import count

import pytest

from specfleet_engine.core.fault_isolation import FaultIsolator
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, fixed, join, run, solo, submit

REQUESTS = [
    ask(LOOP),
    ask("Once upon", 0.8, seed=3),
    ask("A long prompt. " * 9, 0.5, seed=1, frequency_penalty=0.5),
    ask("b"),
]


@pytest.fixture
def engine(tiny):
    engine = build(tiny.target, tiny.draft, max_tokens=64)
    assume_costs(engine)
    return engine


def break_from(owner, method, call):
    real = getattr(owner, method)
    calls = count()

    def broken(*args, **options):
        if next(calls) >= call:
            raise ZeroDivisionError(method)
        return real(*args, **options)

    setattr(owner, method, broken)


def finish(engine, sabotage):
    failures = {}
    chunks = {}
    isolator = FaultIsolator(engine, failures.__setitem__)
    sabotage([submit(engine, request, str(index)) for index, request in enumerate(REQUESTS)])
    while engine.busy:
        for chunk in isolator.step():
            chunks.setdefault(chunk.request_id, []).append(chunk)
    assert engine.pool.free == engine.pool.pages
    return {int(name): join(each) for name, each in chunks.items() if name not in failures}, failures


@pytest.mark.parametrize("policy", [fixed(3), adaptive()])
@pytest.mark.parametrize("call", [0, 2])
@pytest.mark.parametrize(
    ("part", "method"), [(None, "noise_keys"), ("logits_processor", "plan"), ("detokenizer", "push")]
)
def test_the_others_give_their_own_answers(engine, policy, part, method, call):
    expected = dict(enumerate(solo(engine, REQUESTS)))
    engine.set_policy(policy)
    replies, failures = finish(engine, lambda all: break_from(getattr(all[2], part) if part else all[2], method, call))
    assert {name: str(error) for name, error in failures.items()} == {"2": method}
    assert replies == {index: expected[index] for index in (0, 1, 3)}


@pytest.mark.parametrize(("part", "method"), [("scheduler", "_keep_accepted_kv"), ("evictor", "evict")])
def test_so_do_they_if_keeping_its_tokens_raises(tiny, part, method):
    engine = build(tiny.target, tiny.draft, max_tokens=64, eviction="H2O", kv_budget=512)
    expected = dict(enumerate(solo(engine, REQUESTS)))
    engine.set_policy(fixed(3))
    owner = engine.scheduler.evictor if part == "evictor" else getattr(engine, part)
    real = getattr(owner, method)
    setattr(owner, method, lambda sequence, *rest: 1 / 0 if sequence.id == "2" else real(sequence, *rest))
    replies, failures = finish(engine, lambda _: None)
    assert list(failures) == ["2"] and replies == {index: expected[index] for index in (0, 1, 3)}


@pytest.mark.parametrize("policy", [PLAIN, fixed(3)])
@pytest.mark.parametrize(
    "settings", [{}, {"dtype": "bfloat16"}, {"quantization": "int8"}, {"backend": "reference"}], ids=str
)
def test_logits_that_turn_to_nan_fail_their_request_alone(tiny, policy, settings):
    engine = build(tiny.target, tiny.draft, prefix_caching=False, **settings)
    expected = dict(enumerate(solo(engine, REQUESTS)))
    engine.set_policy(policy)

    def poison_kv(sequences):
        step = engine.step

        def poisoning_step():
            if sequences[1].output_tokens > 4:
                engine.runner._cache.memory[sequences[1].kv.pages[:1]] = 255  # NaN in every float format
            return step()

        engine.step = poisoning_step

    replies, failures = finish(engine, poison_kv)
    assert list(failures) == ["1"] and "NaN" in str(failures["1"])
    assert replies == {index: expected[index] for index in (0, 2, 3)}


def test_a_draft_pass_that_raises_leaves_no_unwritten_page_in_the_cache(tiny):
    engine = build(tiny.target, tiny.target, draft_quantization="none")
    runner = engine.speculator.draft.runner
    request = ask("A shared prompt. " * 20, 0.8, seed=1)
    isolator = FaultIsolator(engine, print)
    logits = runner.logits
    break_from(runner, "logits", 0)
    engine.set_policy(fixed(3))
    submit(engine, request, "first")
    while engine.busy:
        isolator.step()
    runner.logits = logits
    run(engine, [request])
    assert engine.stats.hits == engine.stats.trials > 0


def test_a_broken_draft_fails_nobody(engine):
    expected = dict(enumerate(solo(engine, REQUESTS)))
    engine.set_policy(fixed(3))
    assert finish(engine, lambda _: break_from(engine.speculator.draft.runner, "logits", 7)) == (expected, {})


def test_a_draft_that_raises_while_it_keeps_its_tokens_fails_nobody(engine):
    expected = dict(enumerate(solo(engine, REQUESTS)))
    engine.set_policy(fixed(3))
    assert finish(engine, lambda _: break_from(engine.speculator.draft.cache, "keep", 7)) == (expected, {})


def test_an_error_while_the_draft_begins_a_step_fails_nobody(engine):
    expected = dict(enumerate(solo(engine, REQUESTS)))
    engine.set_policy(fixed(3))
    calls = count()
    engine.speculator.draft.begin_step = lambda _: 1 / 0 if next(calls) == 8 else []
    assert finish(engine, lambda _: None) == (expected, {})
    assert next(calls) > 8


def test_a_request_that_finishes_in_a_step_that_raises_leaves_nothing_after_its_abort(engine):
    engine.set_policy(fixed(3))
    finishing = submit(engine, ask("a", max_tokens=1), "finishing")
    break_from(submit(engine, ask("b"), "raising"), "extend", 0)
    assert engine.speculator.draft.cache.reserve(finishing, 1, headroom_pages=0)
    with pytest.raises(ZeroDivisionError):
        engine.step()
    assert finishing.finish_reason
    engine.abort("finishing")
    engine.abort("raising")
    assert engine.pool.free == engine.pool.pages


def test_a_broken_target_is_not_blamed_on_requests(engine):
    with pytest.raises(ZeroDivisionError):
        finish(engine, lambda _: break_from(engine.runner, "logits", 4))


@pytest.mark.parametrize("method", ["noise_keys", "extend"])
def test_with_nobody_to_tell_the_step_raises(engine, method):
    break_from(submit(engine, ask("a", 1), "a"), method, 0)
    with pytest.raises(ZeroDivisionError):
        engine.step()
