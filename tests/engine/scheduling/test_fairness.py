"""No request holds the others up. Everything here is counted in steps and tokens, and nothing in seconds."""

import json
from collections import Counter
from dataclasses import replace
from itertools import count, pairwise

import pytest

from specfleet_engine.kernels.cpu.backend import CpuKernels
from specfleet_engine.sampling.time_budget import TimeBudget, refill
from tests.support.costs import assume_costs
from tests.support.engine import LOOP, PLAIN, adaptive, ask, build, choices, run, solo, submit, watch_batches
from tests.support.kv import PAGE_BYTES

SHORT = ask("Hello", max_tokens=1)
FORCED = json.dumps({"type": "array", "prefixItems": [{"type": "boolean"}], "minItems": 50, "items": {"const": 0}})


def plain_engine(tiny, pages=None, **settings):
    if pages:
        settings |= {"kv_size": str(pages * PAGE_BYTES), "max_model_len": 16 * pages}
    engine = build(tiny.target, **settings)
    engine.set_policy(PLAIN)
    return engine


def submit_all(engine, requests, name="heavy"):
    return [submit(engine, request, f"{name} {index}") for index, request in enumerate(requests)]


def steps_until_finished(engine, sequence):
    for steps in range(1, 2000):
        engine.step()
        if sequence.finish_reason:
            return steps
    raise AssertionError("it starves")


def prompts(number, length, caller="heavy", max_tokens=50):
    return [replace(ask(f"{n:3}" + "x" * length, max_tokens=max_tokens), caller=caller) for n in range(number)]


@pytest.mark.parametrize("head_start", [0, 1, 4, 12])
@pytest.mark.parametrize(
    ("heavy", "settings"),
    [
        pytest.param(choices(ask(LOOP * 3, 1, 100), 128), {}, id="128 choices"),
        pytest.param([ask(LOOP * 10)], {}, id="a long prompt"),
        pytest.param(prompts(60, 400), {}, id="60 prompts"),
        pytest.param(prompts(128, 0), {"max_sequences": 16}, id="every place, with shorter prompts"),
        pytest.param(choices(ask(LOOP, 1, 300), 128), {"pages": 40}, id="every page"),
        pytest.param(prompts(60, 150, max_tokens=300), {"pages": 40}, id="every page, with 60 prompts"),
        pytest.param([ask(LOOP * 3), ask("a" + LOOP * 3)], {"pages": 60}, id="one that waits for another's pages"),
    ],
)
def test_a_short_request_is_served_in_the_next_step(tiny, heavy, settings, head_start):
    engine = plain_engine(tiny, **settings)
    submit_all(engine, heavy)
    for _ in range(head_start):
        engine.step()
    assert steps_until_finished(engine, submit(engine, SHORT, "short")) == 1


def test_choices_that_take_every_token_of_a_step_leave_some_for_a_newcomer(tiny):
    engine = plain_engine(tiny, max_tokens=16)
    submit_all(engine, choices(ask("a", 1, 100), 32))
    for _ in range(10):
        engine.step()
    assert steps_until_finished(engine, submit(engine, ask("x" * 40, max_tokens=1), "other")) <= 6


def test_a_short_request_passes_preempted_ones_that_do_not_fit(tiny):
    engine = plain_engine(tiny, pages=30)
    for name in "abcde":
        submit(engine, ask(name, max_tokens=350), name)
    while not engine.stats.preemptions:
        engine.step()
    steps_until_finished(engine, submit(engine, SHORT, "short"))
    assert max(sequence.output_tokens for sequence in engine.scheduler.running) < 150


def test_choices_that_share_their_prompts_give_way_together(tiny):
    engine = plain_engine(tiny, pages=48)
    submit_all(engine, [choice for each in prompts(3, 158, max_tokens=100) for choice in choices(each, 2)])
    for _ in range(5):
        engine.step()
    assert len(engine.scheduler.running) == 6
    assert steps_until_finished(engine, submit(engine, ask(LOOP * 2, max_tokens=1), "other")) <= 2


def test_the_choices_of_a_short_prompt_pass_a_long_one(tiny):
    engine = plain_engine(tiny, max_tokens=64)
    submit(engine, ask(LOOP * 5), "long")
    *_, last = submit_all(engine, choices(ask("x" * 90, 1, 1), 16))
    assert steps_until_finished(engine, last) <= 3


def test_a_stream_has_every_step_and_128_choices_take_turns_beside_it(tiny):
    engine = plain_engine(tiny)
    submit(engine, ask("Once", max_tokens=100), "stream")
    heavy = submit_all(engine, choices(ask(LOOP, 1, 100), 128))
    for _ in range(5):
        engine.step()
    batches = watch_batches(engine)
    for _ in range(30):
        engine.step()
    turns = Counter(name for batch in batches for name in batch)
    assert turns.pop("stream") == 30 and max(map(len, batches)) < 64
    assert len(turns) == len(heavy) and max(turns.values()) - min(turns.values()) <= 1


def test_a_chunk_shrinks_as_its_context_grows(tiny):
    engine = plain_engine(tiny)
    batches = watch_batches(engine)
    run(engine, [ask(LOOP * 10, max_tokens=1)])
    *chunks, _ = [batch["0"] for batch in batches]
    assert chunks == sorted(chunks, reverse=True) and chunks[0] == engine.runner.prefill_tokens > 3 * chunks[-1]


def flood(engine, until, request):
    """Keeps 20 short requests waiting, and returns the steps that it takes for `until` to finish."""
    names = count()
    for steps in range(1, 500):
        while len(engine.scheduler.waiting) < 20:
            name = str(next(names))
            submit(engine, replace(request, cache_salt=name), name)
        engine.step()
        if until.finish_reason:
            return steps
    raise AssertionError("it starves")


def test_a_long_prompt_keeps_a_quarter_of_each_step_in_a_flood_of_short_ones(tiny):
    engine = plain_engine(tiny, max_tokens=64)
    long = submit(engine, ask(LOOP * 2, max_tokens=1), "long")
    assert flood(engine, long, ask("x" * 10, max_tokens=1)) == 2 * len(LOOP) / 16


def test_short_requests_stop_passing_a_long_one_once_they_are_what_keeps_it_out(tiny):
    engine = plain_engine(tiny, pages=30)
    submit(engine, ask("x" * 200, max_tokens=10), "first")
    engine.step()
    long = submit(engine, ask(LOOP * 2, max_tokens=1), "long")
    assert flood(engine, long, ask("x" * 10, max_tokens=6)) < 30


def test_60_prompts_count_as_one_caller_beside_another_long_prompt(tiny):
    engine = plain_engine(tiny, max_tokens=64)
    heavy = submit_all(engine, prompts(60, 100, max_tokens=1))
    steps_until_finished(engine, submit(engine, ask(LOOP * 2, max_tokens=1), "other"))
    assert 1 <= sum(bool(each.finish_reason) for each in heavy) <= 4


@pytest.mark.parametrize("settings", [{"max_sequences": 16}, {"pages": 64}], ids=str)
def test_two_callers_with_many_choices_get_equal_shares(tiny, settings):
    engine = plain_engine(tiny, **settings)
    for name in ("early", "late"):
        submit_all(engine, choices(ask(name, 1, 200), 100, caller=name), name)
        for _ in range(3):
            engine.step()
    preemptions = engine.stats.preemptions
    engine.step()
    running = Counter(sequence.caller for sequence in engine.scheduler.running)
    assert abs(running["early"] - running["late"]) <= 2 and running["late"] >= 7
    assert engine.stats.preemptions == preemptions


def test_choices_that_gave_way_still_equal_their_solo_runs(tiny, engine):
    small = plain_engine(tiny, pages=16)
    requests = [*choices(ask(LOOP[:20], 1, 60, seed=1), 12), ask(LOOP[:70], 1, 60, seed=2)]
    sequences = submit_all(small, requests[:-1])
    for _ in range(10):
        small.step()
    sequences.append(submit(small, requests[-1], "other"))
    assert steps_until_finished(small, sequences[-1]) == 60
    while small.busy:
        small.step()
    outputs = [tuple(each.tokens[each.prompt_tokens :]) for each in sequences]
    assert small.stats.preemptions and outputs == [reply.tokens for reply in solo(engine, requests)]


@pytest.mark.parametrize("settings", [{"max_sequences": 100}, {"pages": 120}], ids=str)
def test_a_step_tries_to_admit_only_a_few_of_the_callers_whose_choices_wait(tiny, settings):
    engine = plain_engine(tiny, **settings)
    for name in map(str, range(40)):
        submit_all(engine, choices(ask(name, 1), 4, caller=name), name)
    for _ in range(4):
        engine.step()
    policy = engine.scheduler.policy
    tried = []
    victims_for = policy.victims_for
    policy.victims_for = lambda newcomer, shortfall: tried.append(newcomer) or victims_for(newcomer, shortfall)
    engine.step()
    running = Counter(sequence.caller for sequence in engine.scheduler.running)
    assert len(running) == 40 and max(running.values()) - min(running.values()) <= 2
    assert 1 <= len(tried) <= 6


def test_a_lower_priority_goes_first_and_equal_ones_in_order_of_arrival(tiny):
    engine = plain_engine(tiny, max_sequences=1)
    for name, priority in [("d", 5), ("b", 0), ("c", 0), ("a", -1)]:
        submit(engine, replace(ask(LOOP if name in "ab" else "x", max_tokens=1), priority=priority), name)
    assert [chunk.request_id for _ in range(4) for chunk in engine.step()] == list("abcd")


def test_a_worse_priority_does_not_pass_a_better_one_that_waits_for_pages(tiny):
    engine = plain_engine(tiny, pages=20)
    submit(engine, ask("x" * 200, max_tokens=5), "running")
    engine.step()
    urgent = submit(engine, replace(ask(LOOP, max_tokens=1), priority=-1), "urgent")
    short = submit(engine, SHORT, "short")
    steps_until_finished(engine, short)
    assert urgent.finish_reason


def test_a_worse_priority_does_not_take_the_places_of_choices_that_wait_for_their_prompt(tiny):
    engine = plain_engine(tiny, max_sequences=4)
    for name in "abc":
        submit(engine, ask(name, max_tokens=50), name)
    *_, last = submit_all(engine, choices(replace(ask("urgent", 1, 10), priority=-1), 4))
    assert steps_until_finished(engine, last) == 11


@pytest.mark.parametrize(("priorities", "victim"), [((0, 0), "young"), ((1, 0), "old")])
def test_the_worst_priority_is_preempted_and_among_equals_the_youngest(tiny, priorities, victim):
    engine = plain_engine(tiny, pages=8)
    for name, priority in zip(("old", "young"), priorities, strict=True):
        submit(engine, replace(ask(name, max_tokens=100), priority=priority), name)
        engine.step()
    while not engine.stats.preemptions:
        engine.step()
    assert [sequence.id for sequence in engine.scheduler.waiting] == [victim]


def test_choices_that_fill_the_queue_do_not_turn_another_caller_away(tiny):
    engine = plain_engine(tiny, max_sequences=1)
    heavy = submit_all(engine, choices(ask("a", 1), 5))
    engine.step()
    others = [submit(engine, SHORT, name) for name in "ab"]
    overflows = engine.scheduler.overflows
    assert [overflows(each, max_queue=2) for each in (heavy[0], heavy[-1], *others)] == [False, True, False, False]
    assert overflows(others[-1], max_queue=1)


def test_choices_that_only_wait_for_their_prompt_need_no_queue(tiny):
    engine = plain_engine(tiny, max_sequences=4, max_tokens=16)
    heavy = submit_all(engine, choices(ask(LOOP, 1), 4))
    engine.step()
    assert not any(engine.scheduler.overflows(each, max_queue=0) for each in heavy)


@pytest.mark.parametrize(
    ("sampling", "unit_s"), [({"schema": FORCED}, 0.015), ({"logprobs": 20}, 0.03)], ids=["grammar", "logprobs"]
)
def test_a_callers_host_work_takes_a_bounded_share_of_the_time(tiny, engine, sampling, unit_s):
    """By these clocks a pass takes 20 ms, and a token's mask or log probabilities 30 ms."""
    now = Counter()

    def host_timer():
        now["host"] += unit_s
        return now["host"]

    def clock():
        return 0.02 * len(batches)

    batches = []
    slow = assume_costs(build(tiny.target, clock=clock, host_timer=host_timer))
    slow.set_policy(adaptive(lookup=False))
    batches = watch_batches(slow)
    requests = choices(ask("a", 1, 12, seed=1, **sampling), 24)
    stream = submit(slow, ask("Once", max_tokens=1500), "stream")
    heavy = submit_all(slow, requests)
    spent = []
    for _ in range(200):
        slow.step()
        spent.append(now["host"] / 2)  # each measurement reads the timer twice
    assert stream.output_tokens == 200 and sum(each.output_tokens for each in heavy) > 30
    overdraft_s = 0.15 if "schema" in sampling else 0.75  # log probabilities are paid for after the step, all at once
    assert max(after - before for before, after in pairwise(spent)) < overdraft_s
    assert spent[-1] < 0.55 * clock() + overdraft_s
    slow.abort("stream")
    while slow.busy:
        slow.step()
    assert [tuple(each.tokens[1:]) for each in heavy[:3]] == [reply.tokens for reply in solo(engine, requests[:3])]


@pytest.mark.parametrize(("callers", "slowdown"), [(2, 1), (4, 3)])
def test_several_callers_with_dear_grammars_share_one_bound(tiny, callers, slowdown):
    """A pass takes 20 ms. A piece of grammar work takes 15 ms of CPU, and `slowdown` times that in real time."""
    readings = count(1)
    now = Counter()

    def host_timer():
        now["host"] = 0.015 * (next(readings) // 2)  # it advances between the two readings of a measurement
        return now["host"]

    batches = []
    engine = build(tiny.target, clock=lambda: 0.02 * len(batches) + slowdown * now["host"], host_timer=host_timer)
    engine.set_policy(adaptive(lookup=False))
    batches = watch_batches(assume_costs(engine))
    submit(engine, ask("Once", max_tokens=1500), "stream")
    for name in map(str, range(callers)):
        submit_all(engine, choices(ask("a", 1, 150, schema=FORCED), 24, caller=name), name)
    spent = []
    for _ in range(150):
        engine.step()
        spent.append(now["host"])
    assert 0.3 < (spent[-1] - spent[49]) / (100 * 0.02) < 0.9


def test_many_callers_with_ordinary_grammars_skip_no_step():
    budgets = [TimeBudget(count(step=0.0008).__next__) for _ in range(256)]
    for _ in range(200):
        for budget in budgets:
            with budget.spend():
                pass
        refill(budgets, step_s=0.02)
        assert not any(budget.exhausted for budget in budgets)


@pytest.mark.parametrize("scored", [{}, {"logprobs": 0, "prompt_logprobs": True}], ids=["plain", "scored too"])
def test_a_prompt_that_needs_every_row_of_logits_does_not_hold_up_a_short_one(tiny, monkeypatch, scored):
    monkeypatch.setattr(CpuKernels, "max_scored_rows", 24)
    engine = plain_engine(tiny, max_sequences=8)
    long = submit(engine, ask(LOOP * 2, logprobs=0, prompt_logprobs=True), "long")
    engine.step()
    assert long.kv.computed == 16
    assert steps_until_finished(engine, submit(engine, ask("Hello", max_tokens=1, **scored), "short")) == 1


def test_a_plain_prompt_goes_on_after_a_shorter_one_has_taken_every_row_of_logits(tiny, monkeypatch):
    monkeypatch.setattr(CpuKernels, "max_scored_rows", 24)
    engine = plain_engine(tiny, max_sequences=8)
    submit(engine, ask("x" * 100, logprobs=0, prompt_logprobs=True), "scored")
    assert steps_until_finished(engine, submit(engine, ask(LOOP, max_tokens=1), "plain")) == 1
